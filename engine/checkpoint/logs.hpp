#pragma once

#include <functional>
#include <string>

#include <troupe/io/formats/json.hpp>

/// These functions read the logs of a run folder, whose run may still be writing them.
namespace troupe {

/// This format version is on each line of the logs.
inline constexpr int log_format_version = 1;

/// Visits each whole line that holds an object, with or without a comma after it. A file that is missing has none.
/// It looks at those that begin within `bytes` of `from`. Throws InputError for the lines of a newer Troupe.
void read_log(const fs::path& path, const std::function<void(const Json&)>& visit, std::size_t from = 0,
              std::size_t bytes = SIZE_MAX);

/// Returns the line's number under `key`, or NaN if it has none.
double number_in(const Json& line, const std::string& key);

/// Returns the line's string under `key`, or an empty one if it has none.
std::string text_in(const Json& line, const std::string& key);

/// Returns the fraction of groups with equal rewards, from equal_reward_groups, filtered_groups and groups.
inline double equal_share(double equal, double filtered, double groups) {
  return (equal + filtered) / (groups + filtered);
}

/// Formats the value with two decimals, or as a dash if it is NaN.
std::string figure_text(double value);

/// Formats a duration as "4:05" or "1:04:05".
std::string clock_text(double seconds);

}  // namespace troupe
