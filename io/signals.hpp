#pragma once

#include <array>
#include <csignal>

namespace troupe {

inline constexpr std::array stop_signals{SIGINT, SIGTERM, SIGUSR1, SIGHUP};

/// While this object lives, the `stop_signals` are only noted. A further signal, a second or more after the first, ends
/// the process at once. Only one such object may live at a time.
///
/// SIGPIPE is ignored from then on: Ctrl-C also ends the `tee` that reads the progress, before the run has saved.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// Returns the first signal, or 0.
  static int received();

 private:
  std::array<struct sigaction, stop_signals.size()> before_{};
};

}  // namespace troupe
