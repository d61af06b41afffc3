#pragma once

#include <troupe/engine/config/keys.hpp>

/// Keys are declared with these helpers.
namespace troupe::declare {

inline constexpr auto same = Key::Resume::same, may_change = Key::Resume::may_change;

inline Rule from(double min, double max = Rule().max) { return {.min = min, .max = max}; }
inline Rule positive(double max = Rule().max) { return {.max = max, .above_min = true}; }
inline Rule or_auto(Rule rule) {
  rule.or_auto = true;
  return rule;
}
inline Rule one_of(std::vector<std::string> choices) { return {.choices = std::move(choices)}; }
inline Rule path() { return {.text = Rule::Text::path}; }

inline Rule folder_or_name() { return {.text = Rule::Text::folder_or_name}; }

}  // namespace troupe::declare
