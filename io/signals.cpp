#include <atomic>

#include <unistd.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/net/ucx.hpp>
#include <troupe/io/signals.hpp>

namespace troupe {
namespace {

// A signal handler has no other place to write to.
std::atomic<int> first_signal = 0;
std::atomic<double> first_time = 0;

void on_signal(int signal) {
  // Tools such as timeout send one signal twice, to the process and to its group.
  double earlier = 0;
  if (first_time.compare_exchange_strong(earlier, steady_seconds())) {
    first_signal = signal;
  } else if (steady_seconds() - earlier >= 1) {
    ::_exit(128 + signal);
  }
}

}  // namespace

StopSignals::StopSignals() {
  first_signal = 0;
  first_time = 0;
  ucx::release_hangup_signal();
  std::signal(SIGPIPE, SIG_IGN);
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < stop_signals.size(); ++i) {
    ::sigaction(stop_signals[i], nullptr, &before_[i]);
    // Under nohup, a hang-up stays ignored.
    if (stop_signals[i] != SIGHUP || before_[i].sa_handler != SIG_IGN) ::sigaction(stop_signals[i], &action, nullptr);
  }
}

StopSignals::~StopSignals() {
  for (std::size_t i = 0; i < stop_signals.size(); ++i) ::sigaction(stop_signals[i], &before_[i], nullptr);
}

int StopSignals::received() { return first_signal; }

}  // namespace troupe
