#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <poll.h>
#include <sys/types.h>

#include <troupe/io/files.hpp>

namespace troupe {

/// Returns the absolute path of a program, which is looked up in PATH unless its name has a slash. Throws InputError.
std::string find_program(const std::string& name);

using Variables = std::map<std::string, std::string>;

/// A program that exchanges lines with this process, and all that it starts, in whatever session or group. They are
/// killed when the program ends, when this object does, and when the thread that made it does, even by SIGKILL.
class ProcessTree {
 public:
  /// Throws InputError if the program is not found, and Error if no process can be made.
  /// `variables` are set in its environment, over those of this process.
  explicit ProcessTree(const std::vector<std::string>& command, const Variables& variables = {});
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;
  /// Kills the processes, and waits for two seconds at most.
  ~ProcessTree();

  pid_t pid() const { return pid_; }

  /// Writes to the program's stdin. What does not fit the pipe waits for flush().
  void send(std::string_view bytes);
  void flush();
  bool has_unsent() const { return !unsent_.empty(); }
  void close_input() { input_ = Descriptor(); }

  /// Returns the whole lines that the program has written since the last call. A very long one comes in pieces.
  std::vector<std::string> read_output() { return output_.read(); }
  std::vector<std::string> read_errors() { return errors_.read(); }
  /// Adds the descriptors to poll before reading the program's output or errors, or flushing its input.
  void watch(std::vector<pollfd>& descriptors) const;

  /// Returns the program's exit status once it has ended, or minus the signal that killed it.
  std::optional<int> status() const;
  /// Says whether a signal such as SIGSTOP has stopped the program.
  bool is_stopped() const;

 private:
  struct Lines {
    std::vector<std::string> read();

    std::size_t max_bytes;
    Descriptor from{};
    std::string unfinished;
  };

  void end() const;

  pid_t keeper_ = -1, pid_ = -1;
  /// The reading end stays open here too, so that a write never raises SIGPIPE.
  Descriptor input_, input_reader_;
  std::string unsent_;
  Lines output_, errors_;
};

}  // namespace troupe
