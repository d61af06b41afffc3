#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include <troupe/io/calls/output.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

std::string_view LastOutput::add(std::string_view line) {
  constexpr std::size_t kept_lines = 20, max_line_bytes = 2000;
  line = trim_end(line.substr(0, max_line_bytes));
  if (line.empty()) return line;
  if (lines_.size() == kept_lines) lines_.pop_front();
  return lines_.emplace_back(line);
}

std::string LastOutput::explain(std::string text) const {
  if (lines_.empty()) return text;
  return text += fmt::format(". Its last output:\n{}", fmt::join(lines_, "\n"));
}

std::optional<std::string> OutputRation::pass(std::string_view line, double now) {
  if (line.empty()) return std::nullopt;
  credit_ = std::min(burst_lines, credit_ + lines_per_second * (now - std::exchange(counted_at_, now)));
  if (credit_ < 1) {
    ++left_out_;
    return std::nullopt;
  }
  --credit_;
  const std::size_t count = std::exchange(left_out_, 0);
  return count > 0 ? fmt::format("({} lines left out) {}", count, line) : std::string(line);
}

}  // namespace troupe
