#pragma once

#include <functional>
#include <string>

#include <troupe/io/formats/json.hpp>

/// Reads the logs of a run folder, whose run may still be writing them.
namespace troupe {

/// The version on each line of the logs.
inline constexpr int log_format_version = 1;

/// Visits each whole line that holds an object, with or without a comma after it. A file that is missing has none.
/// It looks at those that begin within `bytes` of `from`. Throws InputError for the lines of a newer Troupe.
void read_log(const fs::path& path, const std::function<void(const Json&)>& visit, std::size_t from = 0,
              std::size_t bytes = SIZE_MAX);

/// NaN unless the line has that number.
double number_in(const Json& line, const std::string& key);

/// Empty unless the line has that string.
std::string text_in(const Json& line, const std::string& key);

/// The share of groups with equal rewards, from equal_reward_groups, filtered_groups and groups.
inline double equal_share(double equal, double filtered, double groups) {
  return (equal + filtered) / (groups + filtered);
}

/// Two decimals, or a dash for NaN.
std::string figure_text(double value);

/// "4:05" or "1:04:05".
std::string clock_text(double seconds);

}  // namespace troupe
