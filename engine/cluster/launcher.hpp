#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/subprocess.hpp>

namespace troupe {

/// Returns the place that a Launcher has started this program for, if `words` are such a command line.
std::optional<Place> launched_place(const std::vector<std::string>& words);

/// Starts this program for some places, here or through ssh, and reads what they print. A child that stays stopped
/// for cluster.timeout_seconds is killed.
///
/// Each gets the invitation through its stdin, and ends when that closes: so none outlives this object or its process.
class Launcher {
 public:
  struct End {
    /// This is the child's index among the places.
    std::size_t index;
    std::int64_t incarnation;
    /// It is the status as Subprocess gives it.
    int status;
    /// This says how it ended, such as "it was killed by SIGKILL", with its last line.
    std::string how;
  };

  using Show = std::function<void(const Place& place, const std::string& line)>;

  /// `config` and `places` must outlive it.
  Launcher(const RunConfig& config, const std::vector<Place>& places, Invitation invitation, Show show);

  /// The process starts in a later poll(), once the place's last one has ended and so has let go of its device.
  void start(std::size_t index, std::int64_t incarnation) { unstarted_[index] = incarnation; }
  void kill(std::size_t index);
  void signal(int number) const;
  /// Starts children, shows their output, and returns those that have ended since the last call. Call it often.
  /// `has_joined` takes a place's index. Throws InputError if a command cannot be run.
  std::vector<End> poll(const std::function<bool(std::size_t)>& has_joined);
  /// Waits at most `seconds` for all children to end, or only for that of one place. Returns false if the time runs
  /// out.
  bool wait(double seconds, std::optional<std::size_t> only = {});
  /// Tells all children to end.
  void hang_up();

 private:
  struct Child {
    /// An ssh that ended at a stop signal would take its worker along, before that has saved.
    Child(std::int64_t own_incarnation, const std::vector<std::string>& command, std::string_view input, bool is_ssh)
        : incarnation(own_incarnation), process(command, input, /*ignores_stop_signals=*/is_ssh) {}

    std::int64_t incarnation;
    Subprocess process;
    std::string last_line;
    std::optional<double> stopped_at;
    bool was_frozen = false;
  };

  std::vector<std::string> command_for(const Place& place) const;
  void watch_children();
  std::string describe_end(const Place& place, const Child& child, int status) const;

  const RunConfig& config_;
  const std::vector<Place>& places_;
  Invitation invitation_;
  Show show_;
  /// The program's path is taken at the start, since the system has another name for the file once that is replaced.
  std::string program_;
  AwakeClock clock_;
  /// Each place maps to the incarnation that is to start there.
  std::map<std::size_t, std::int64_t> unstarted_;
  std::map<std::size_t, Child> children_;
  std::vector<End> ended_;
};

}  // namespace troupe
