#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/text/jinja/limits.hpp>

// These are Python's operations on strings, over valid UTF-8. Each one charges the render's budget.
namespace troupe::jinja {

enum class Side : std::uint8_t { start, end, both };

/// Implements Python's `isspace`, which adds four ASCII separators to Unicode's white space.
bool is_space(char32_t code);

/// Appends within the size limit.
void append(std::string& out, std::string_view text);

std::vector<std::string_view> characters(std::string_view text, std::size_t limit = max_size);
std::size_t count_characters(std::string_view text);

/// Returns the byte offset of the first `part` from `from` on, or npos, in linear time.
std::size_t find_part(std::string_view text, std::string_view part, std::size_t from = 0);

/// Strips the characters of `set`, or else white space.
std::string_view strip(std::string_view text, Side side, std::optional<std::string_view> set = std::nullopt);

/// Cuts at `separator`, or else at runs of white space, `limit` times at most unless that is negative.
std::vector<std::string> split(std::string_view text, std::optional<std::string_view> separator, std::int64_t limit);
std::vector<std::string> split_from_end(std::string_view text, std::optional<std::string_view> separator,
                                        std::int64_t limit);
std::vector<std::string> split_lines(std::string_view text, bool keep_ends);

std::string replace(std::string_view text, std::string_view from, std::string_view to, std::int64_t limit);

std::string to_lower(std::string_view text);
std::string to_upper(std::string_view text);
std::string capitalize(std::string_view text);
/// Capitalizes the first character and each one that follows a character which `ends_word`.
std::string to_title(std::string_view text, bool (*ends_word)(char32_t));
bool is_cased(char32_t code);

std::string escape_html(std::string_view text);

}  // namespace troupe::jinja
