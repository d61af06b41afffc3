#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <troupe/io/files.hpp>

/// The two small languages inside bash. Each gives no value where it cannot tell what bash would give.
namespace troupe::shell {

/// Computes the inside of `$((...))`. It has no assignments.
std::optional<std::int64_t> compute(std::string_view expression,
                                    const std::function<std::string(const std::string&)>& variable);

/// Decides the words of `test` or `[`, or with `has_patterns` those of `[[`. Relative paths start at `folder`.
std::optional<bool> decide(std::span<const std::string> words, bool has_patterns, const fs::path& folder);

}  // namespace troupe::shell
