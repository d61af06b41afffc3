#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

namespace troupe {

/// The last lines that a process has printed, which explain its failure.
class LastOutput {
 public:
  /// Returns the line as it is kept, which is empty if it was blank.
  std::string_view add(std::string_view line);
  /// Returns `text` with the kept lines after it.
  std::string explain(std::string text) const;

 private:
  std::deque<std::string> lines_;
};

/// Thins out a flood of lines on their way to a log.
class OutputRation {
 public:
  /// Returns the text to log, which says how many lines were left out before it; or nothing.
  std::optional<std::string> pass(std::string_view line, double now);

 private:
  static constexpr double burst_lines = 1000, lines_per_second = 10;

  double credit_ = burst_lines, counted_at_ = 0;
  std::size_t left_out_ = 0;
};

}  // namespace troupe
