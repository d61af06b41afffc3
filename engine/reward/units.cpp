#include <algorithm>
#include <array>
#include <sstream>
#include <utility>
#include <vector>

#include <troupe/engine/reward/latex.hpp>
#include <troupe/engine/reward/units.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Pair = std::pair<std::string_view, std::string_view>;

/// Returns the singular in American spelling, as its usual short form where it has one.
std::string short_form(std::string word) {
  static constexpr auto names = std::to_array<Pair>({
      {"meter", "m"},       {"centimeter", "cm"}, {"millimeter", "mm"}, {"kilometer", "km"}, {"inch", "in"},
      {"inche", "in"},      {"foot", "ft"},       {"feet", "ft"},       {"yard", "yd"},      {"mile", "mi"},
      {"gram", "g"},        {"kilogram", "kg"},   {"pound", "lb"},      {"ounce", "oz"},     {"liter", "l"},
      {"milliliter", "ml"}, {"second", "s"},      {"sec", "s"},         {"minute", "min"},   {"hour", "h"},
      {"hr", "h"},          {"deg", "degree"},    {"usd", "dollar"},    {"per", "/"},        {"every", "/"},
      {"each", "/"},
  });
  if (word.size() > 2 && word.ends_with('s')) word.pop_back();
  if (word.ends_with("tre")) word.replace(word.size() - 2, 2, "er");
  const auto* name = std::ranges::find(names, word, &Pair::first);
  return name == names.end() ? word : std::string(name->second);
}

/// Returns a word for each part of the unit, with "/" between those that divide.
std::vector<std::string> unit_of(std::string_view words) {
  std::string text = latex::lower_case(words), power;
  for (const auto& [from, to] : {Pair{"per cent", "percent"}, {"mph", "mi/h"}, {"kph", "km/h"}}) {
    if (const std::size_t at = text.find(from); at != std::string::npos) text.replace(at, from.size(), to);
  }
  for (std::size_t at = text.find('/'); at != std::string::npos; at = text.find('/', at)) text.replace(at, 1, " per ");
  std::vector<std::string> unit;
  std::istringstream stream(text);
  for (std::string word; stream >> word;) {
    if (word == "square" || word == "sq" || word == "cubic") {
      power = word == "cubic" ? "^3" : "^2";
      continue;
    }
    const std::size_t end = std::min(word.size(), word.find('^'));
    std::string part = short_form(word.substr(0, end)) + word.substr(end) + std::exchange(power, "");
    // A sign may stand beside its own name.
    if (unit.empty() || unit.back() != part) unit.push_back(std::move(part));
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
  // Two dollar signs enclose LaTeX.
  return std::ranges::count(answer, '$') == 1 && !trim(answer).ends_with('$') ? "dollar" : "";
}

bool may_be_one_unit(std::string_view first, std::string_view second) {
  std::vector<std::string> one = unit_of(first), other = unit_of(second);
  if (one.empty() || other.empty()) return true;
  // In "18 every day", nothing says what there are 18 of.
  for (auto [bare, named] : {std::pair(&one, &other), std::pair(&other, &one)}) {
    if (!bare->empty() && bare->front() == "/") named->erase(named->begin(), std::ranges::find(*named, "/"));
  }
  const auto [rest, other_rest] = std::ranges::mismatch(one, other);
  return rest == one.end() || other_rest == other.end();
}

}  // namespace troupe
