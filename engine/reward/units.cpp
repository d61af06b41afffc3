#include <algorithm>
#include <array>
#include <sstream>
#include <utility>

#include <troupe/engine/reward/latex.hpp>
#include <troupe/engine/reward/units.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Pair = std::pair<std::string_view, std::string_view>;

/// The singular in American spelling, as its usual short form where it has one.
std::string short_form(std::string word) {
  static constexpr auto names = std::to_array<Pair>({
      {"meter", "m"},       {"centimeter", "cm"}, {"millimeter", "mm"}, {"kilometer", "km"}, {"inch", "in"},
      {"inche", "in"},      {"foot", "ft"},       {"feet", "ft"},       {"yard", "yd"},      {"mile", "mi"},
      {"gram", "g"},        {"kilogram", "kg"},   {"pound", "lb"},      {"ounce", "oz"},     {"liter", "l"},
      {"milliliter", "ml"}, {"second", "s"},      {"sec", "s"},         {"minute", "min"},   {"hour", "h"},
      {"hr", "h"},          {"deg", "degree"},    {"usd", "dollar"},    {"mph", "mi/h"},     {"per", "/"},
  });
  if (word.size() > 2 && word.ends_with('s')) word.pop_back();
  if (word.ends_with("tre")) word.replace(word.size() - 2, 2, "er");
  const auto* name = std::ranges::find(names, word, &Pair::first);
  return name == names.end() ? word : std::string(name->second);
}

std::string unit_of(std::string_view words) {
  std::string unit, power;
  std::istringstream stream(latex::lower_case(words));
  for (std::string word; stream >> word;) {
    if (word == "square" || word == "sq" || word == "cubic") {
      power = word == "cubic" ? "^3" : "^2";
      continue;
    }
    const std::size_t end = std::min(word.size(), word.find('^'));
    unit += short_form(word.substr(0, end)) + word.substr(end) + std::exchange(power, "");
  }
  return unit;
}

}  // namespace

std::string_view unit_sign_in(std::string_view answer) {
  static constexpr auto signs = std::to_array<Pair>({{"\\$", "dollar"},
                                                     {"%", "percent"},
                                                     {"\\circ", "degree"},
                                                     {"\u00B0", "degree"},
                                                     {"\u20AC", "euro"},
                                                     {"\u00A3", "pound"}});
  for (const auto& [sign, name] : signs) {
    if (answer.find(sign) != std::string_view::npos) return name;
  }
  // Two of them enclose LaTeX.
  return std::ranges::count(answer, '$') == 1 && !trim(answer).ends_with('$') ? "dollar" : "";
}

bool may_be_one_unit(std::string_view first, std::string_view second) {
  const std::string one = unit_of(first), other = unit_of(second);
  return one.empty() || other.empty() || one == other;
}

}  // namespace troupe
