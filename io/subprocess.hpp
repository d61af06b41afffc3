#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <sys/types.h>

#include <troupe/io/files.hpp>

namespace troupe {

/// Both ends of a new pipe, which no child inherits.
struct Pipe {
  Pipe();

  Descriptor reader, writer;
};

/// Starts a child in a session of its own, which gets `death_signal` when this thread ends. Returns its id, or -1. It
/// calls `prepare` with signals blocked and then `execute`, both in this process's memory: they may only make system
/// calls.
pid_t start_child(int death_signal, const std::function<void()>& prepare, const std::function<void()>& execute);

/// A child in a session of its own, so that no terminal's signal reaches it. It is killed, with all that it started,
/// when this object ends; and alone when the thread that started it does. No call blocks.
class Subprocess {
 public:
  /// Looks the program up in PATH. Its stdin holds `input`, which must be short, and stays open. Throws InputError if
  /// it cannot be run. With `ignores_stop_signals` it outlasts a signal that goes to all processes of a job.
  Subprocess(const std::vector<std::string>& command, std::string_view input, bool ignores_stop_signals = false);
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  /// Returns the whole lines that the child has written to stdout or stderr since the last call. A very long one comes
  /// in pieces.
  std::vector<std::string> read_lines();
  /// Returns the child's exit status once it has ended, or minus the signal that killed it.
  std::optional<int> status() const;
  /// Says whether a signal such as SIGSTOP has stopped the child.
  bool is_stopped() const;
  void signal(int number) const;
  /// Kills the child with all that it has started.
  void kill() const;
  void close_input() { input_ = Descriptor(); }

 private:
  pid_t pid_ = -1;
  Descriptor input_, output_;
  std::string unfinished_line_;
};

/// Returns a text such as "ended with status 2" or "was killed by SIGKILL".
std::string describe_status(int status);

/// Returns the text as one word of a POSIX shell.
std::string shell_quoted(std::string_view text);

}  // namespace troupe
