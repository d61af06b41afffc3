#pragma once

#include <array>
#include <csignal>

namespace troupe {

inline constexpr std::array stop_signals{SIGINT, SIGTERM, SIGUSR1, SIGHUP};

/// While it lives, those are only noted. A further one, a second or more after the first,
/// ends the process at once. Only one may live at a time.
///
/// SIGPIPE is ignored from then on: Ctrl-C also ends the `tee` that reads the progress, before the run has saved.
class StopSignals {
 public:
  StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// The first signal, or 0.
  static int received();

 private:
  std::array<struct sigaction, stop_signals.size()> before_{};
};

}  // namespace troupe
