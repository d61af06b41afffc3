#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace troupe {

/// Returns seconds on a clock that never jumps. Only differences mean something.
inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// Returns the seconds since 1970.
inline double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// A clock that counts the seconds since it was made, less those for which this process was suspended. It has to be
/// read several times a second.
class AwakeClock {
 public:
  double seconds() {
    constexpr double longest_gap_seconds = 0.5;
    const double now = steady_seconds();
    return seconds_ += std::min(now - std::exchange(read_at_, now), longest_gap_seconds);
  }

 private:
  double seconds_ = 0, read_at_ = steady_seconds();
};

}  // namespace troupe
