#pragma once

#include <functional>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/io/subprocess.hpp>

namespace troupe {

/// Starts `troupe worker` for the places that are process 0's to start, here or through ssh, and reads what they print.
///
/// Each gets the invitation through its stdin, and ends when that closes: so none outlives this object or its process.
class Launcher {
 public:
  struct Child {
    Child(std::size_t own_index, const std::vector<std::string>& command, std::string_view input)
        : index(own_index), process(command, input) {}

    /// Among the places.
    std::size_t index;
    Subprocess process;
    std::string last_line;
    /// As Subprocess gives it, once all its lines have been shown.
    std::optional<int> status;
  };

  using Show = std::function<void(const Place& place, const std::string& line)>;

  /// `config` and `placement` must outlive it.
  Launcher(const RunConfig& config, const Placement& placement, Invitation invitation, Show show);

  /// Starts children, shows their output, and returns those that have ended since the last call. `has_joined` takes a
  /// place's index. Throws InputError if a command cannot be run.
  std::vector<const Child*> poll(const std::function<bool(std::size_t)>& has_joined);
  /// Waits until all children have ended, or just that of one place; for at most `seconds`.
  void wait(double seconds, std::optional<std::size_t> only = {});
  void start_no_more() { unstarted_.clear(); }
  /// Tells those that are left to end.
  void hang_up();

  /// "was killed by SIGKILL", with its last line; empty while it runs, or if it is not a child.
  std::string describe_end(std::size_t place) const;

 private:
  std::vector<std::string> command_for(const Place& place) const;
  std::vector<const Child*> read_output();

  const RunConfig& config_;
  const Placement& placement_;
  Invitation invitation_;
  Show show_;
  std::list<std::size_t> unstarted_;
  std::list<Child> children_;
};

}  // namespace troupe
