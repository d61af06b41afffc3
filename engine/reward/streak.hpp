#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

namespace troupe {

/// Counts the failures since the last success of a reward or of the tools, and remembers the first of them.
///
/// Calls are numbered as they start. A failure counts only if its call started after every call that has succeeded,
/// since time-outs come late and all together, even where they are a small fraction.
class FailureStreak {
 public:
  /// So many failures in a row stop a run.
  static constexpr std::int64_t limit = 256;

  void succeeded(std::int64_t call) {
    newest_success_ = std::max(newest_success_, call);
    length_ = 0;
  }

  void failed(std::int64_t call, const std::string& cause) {
    if (call > newest_success_ && length_++ == 0) first_cause_ = cause;
  }

  std::int64_t length() const { return length_; }
  const std::string& first_cause() const { return first_cause_; }

 private:
  std::int64_t newest_success_ = -1, length_ = 0;
  std::string first_cause_;
};

}  // namespace troupe
