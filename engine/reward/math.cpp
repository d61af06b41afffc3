#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include <troupe/engine/reward/fraction.hpp>
#include <troupe/engine/reward/latex.hpp>
#include <troupe/engine/reward/math.hpp>
#include <troupe/engine/reward/units.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using namespace latex;

// Longer answers have to be the same to the letter, which bounds the work on them.
constexpr std::size_t max_answer_letters = 1000;

/// A command such as \left is not found in \leftarrow.
void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (std::size_t at = text.find(from); at != npos; at = text.find(from, at)) {
    const std::size_t end = at + from.size();
    const bool whole = !is_letter(from.back()) || !is_letter(text[end]);
    if (whole) text.replace(at, from.size(), to);
    at += whole ? to.size() : from.size();
  }
}

/// Returns the answer without the commands that only set its type.
std::string plain(std::string_view answer) {
  using Change = std::pair<std::string_view, std::string_view>;
  static constexpr auto changes = std::to_array<Change>({
      {"\\\\", "\n"},
      {"\\left", ""},
      {"\\right", ""},
      {"\\displaystyle", ""},
      {",\\! ", ","},
      {"\\!", ""},
      {"\\,", ""},
      {"\\;", " "},
      {"\\ ", " "},
      {"\\quad", " "},
      {"~", " "},
      {"\\(", ""},
      {"\\)", ""},
      {"\\[", ""},
      {"\\]", ""},
      {"\\$", ""},
      {"$", ""},
      {"\u20AC", ""},
      {"\u00A3", ""},
      {"\\%", ""},
      {"%", ""},
      {"^{\\circ}", ""},
      {"^\\circ", ""},
      {"\u00B0", ""},
      {"{,}", ","},
      {"\u2212", "-"},
      {"\u03C0", "\\pi "},
      {"\\dfrac", "\\frac"},
      {"\\tfrac", "\\frac"},
      {"\\leq", "\\le"},
      {"\\geq", "\\ge"},
      {"\\neq", "\\ne"},
      {"<=", "\\le "},
      {">=", "\\ge "},
      {"\u2264", "\\le "},
      {"\u2265", "\\ge "},
      {"\u221E", "\\infty "},
      {"\u2208", "\\in "},
      {"\u00B2", "^2"},
      {"\u00B3", "^3"},
  });
  std::string text(answer);
  for (const auto& [from, to] : changes) replace_all(text, from, to);
  for (const std::string_view wrapper :
       {"\\text{", "\\textbf{", "\\textnormal{", "\\textrm{", "\\textit{", "\\mathrm{", "\\mathbf{", "\\mbox{"}) {
    for (std::size_t at = text.find(wrapper); at != npos; at = text.find(wrapper, at + 1)) {
      const std::size_t close = closing_brace(text, at + wrapper.size() - 1);
      if (close == npos) break;
      text[close] = ' ';
      text.replace(at, wrapper.size(), " ");
    }
  }
  // This removes Markdown's bold, but not a power.
  for (std::size_t at = text.find("**"); at != npos; at = text.find("**", at + 1)) {
    if (at == 0 || !is_digit(text[at - 1]) || !is_digit(text[at + 2])) text.replace(at, 2, "  ");
  }
  text.erase(text.find_last_not_of(". \t\r\n") + 1);
  // This rejoins a unit and its power, which a wrapper has parted.
  for (const auto& [from, to] : {Change{" ^", "^"}, {"^{2}", "^2"}, {"^{3}", "^3"}}) replace_all(text, from, to);
  return std::string(trim(text));
}

/// Takes the "x =" or "x \in" off the front of an answer that has no other equation, and returns that letter.
char take_variable(std::string_view& text) {
  if (text.empty() || !is_letter(text[0])) return 0;
  const std::string_view rest = trim_start(text.substr(1));
  const bool is_member = rest.starts_with("\\in") && rest.size() > 3 && !is_letter(rest[3]);
  if (!is_member && (!rest.starts_with('=') || rest.rfind('=') != 0)) return 0;
  const char variable = text[0];
  text = trim_start(rest.substr(is_member ? 3 : 1));
  return variable;
}

/// Whether it can stand beside a number, as a unit does, and leave its value alone.
bool is_plain_word(std::string_view word) {
  static constexpr auto telling = std::to_array<std::string_view>(
      {"not",     "no",        "or",      "than",   "least", "most",    "over",   "under",   "negative",  "minus",
       "half",    "dozen",     "root",    "sqrt",   "pi",    "sin",     "cos",    "hundred", "thousand",  "million",
       "billion", "trillion",  "tan",     "log",    "ln",    "squared", "cubed",  "below",   "above",     "beyond",
       "except",  "third",     "quarter", "fourth", "fifth", "sixth",   "eighth", "tenth",   "hundredth", "thousandth",
       "halve",   "factorial", "xy",      "xz",     "yz",    "xyz",     "ab",     "bc",      "ac",        "abc"});
  if (word.ends_with("n't")) return false;
  if (word.ends_with("^2") || word.ends_with("^3")) word.remove_suffix(2);
  if (word.ends_with(',')) word.remove_suffix(1);
  const auto in_word = [](char c) { return is_letter(c) || c == '/' || c == '\''; };
  // Most single letters are variables.
  const bool long_enough = word.size() > 1 || word == "m" || word == "g" || word == "s";
  const auto is_it = [lower = lower_case(word)](std::string_view one) {
    return lower == one || lower == std::string(one) + 's';
  };
  return long_enough && std::ranges::all_of(word, in_word) && std::ranges::none_of(telling, is_it);
}

struct Quantity {
  std::optional<Fraction> value;
  /// These are the words after the number.
  std::string_view unit;
};

/// Returns the number in "18", "18 dollars" or "She makes 18 every day".
Quantity quantity_of(std::string_view text) {
  for (std::size_t space = text.find(' '); space != npos && is_plain_word(text.substr(0, space));) {
    text = trim_start(text.substr(space + 1));
    space = text.find(' ');
  }
  const std::string_view whole = text;
  for (std::size_t space = text.rfind(' '); space != npos && is_plain_word(text.substr(space + 1));) {
    text = trim_end(text.substr(0, space));
    space = text.rfind(' ');
  }
  return {Fraction::parse(text), whole.substr(text.size())};
}

/// Returns the text without spaces, and without the braces that LaTeX does not need. Words are in lower case.
std::string spelling_of(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\t' || c == '\r'; });
  for (std::size_t at = text.find('{'); at != npos; at = text.find('{', at + 1)) {
    if (at + 2 < text.size() && text[at + 2] == '}') text.replace(at, 3, 1, text[at + 1]);
  }
  // The answer is a choice among (A) to (E).
  if (text.size() == 3 && text[0] == '(' && is_letter(text[1]) && text[2] == ')') return text.substr(1, 1);
  return text.size() > 1 && std::ranges::all_of(text, is_letter) ? lower_case(text) : text;
}

/// Takes an argument of \frac off `text`: a group in braces, or one character.
std::string_view take_argument(std::string_view& text) {
  text = trim_start(text);
  const std::size_t close = text.starts_with('{') ? closing_brace(text, 0) : npos;
  const std::string_view argument = close == npos ? text.substr(0, 1) : text.substr(1, close - 1);
  text.remove_prefix(close == npos ? argument.size() : close + 1);
  return argument;
}

/// Returns one spelling for \frac{-a}{b}, -\frac{a}{b} and -a/b, where that is the whole answer and a has no sum in it.
std::string spelling_with_ratio(std::string_view whole) {
  std::string_view text = whole, above, below;
  bool negative = text.starts_with('-');
  text = trim_start(text.substr(negative ? 1 : 0));
  if (text.starts_with("\\frac")) {
    text.remove_prefix(5);
    above = trim(take_argument(text));
    below = take_argument(text);
    if (above.starts_with('-')) negative = !negative, above.remove_prefix(1);
  } else if (const std::size_t slash = text.find('/'); slash != npos) {
    above = text.substr(0, slash);
    below = trim(text.substr(slash + 1));
    // In a/2b it is not clear what divides.
    if (below.size() == 1 || std::ranges::all_of(below, is_digit)) text = "";
  }
  if (!text.empty() || above.empty() || above.find_first_of("+-=<>,/") != npos) return spelling_of(std::string(whole));
  return (negative ? "-" : "") + ("\\frac{" + spelling_of(std::string(above))) + "}{" +
         spelling_of(std::string(below)) + "}";
}

/// A tuple, an interval or a set.
struct List {
  std::string brackets;
  std::vector<std::string_view> items;
};

std::optional<List> list_of(std::string_view text) {
  const std::size_t width = text.starts_with("\\{") && text.ends_with("\\}") ? 2 : 1;
  if (text.size() < 2 * width) return std::nullopt;
  List list{{text[width - 1], text.back()}};
  if (width == 1 && (list.brackets.find_first_of("([") != 0 || list.brackets.find_first_of(")]") != 1))
    return std::nullopt;
  text = text.substr(width, text.size() - 2 * width);
  std::size_t start = 0;
  int depth = 0;
  for (std::size_t at = 0; at <= text.size(); ++at) {
    const char c = at < text.size() ? text[at] : ',';
    depth += (c == '(' || c == '[' || c == '{' ? 1 : 0) - (c == ')' || c == ']' || c == '}' ? 1 : 0);
    // The first bracket has closed, as in (1,2) \cup (3,4).
    if (depth < 0) return std::nullopt;
    if (c != ',' || depth > 0) continue;
    const std::string_view item = trim(text.substr(start, at - start));
    // The comma of (1,000) parts thousands.
    if (item.size() > 1 && item[0] == '0' && is_digit(item[1])) return std::nullopt;
    list.items.push_back(item);
    start = at + 1;
  }
  return list.items.size() > 1 && depth == 0 ? std::optional(list) : std::nullopt;
}

/// The signs are the units that were written as $ or %, which plain() has taken out.
bool same_plain(std::string_view first, std::string_view second, std::array<std::string_view, 2> signs = {}) {
  const char first_variable = take_variable(first), second_variable = take_variable(second);
  if (first_variable != 0 && second_variable != 0 && first_variable != second_variable) return false;
  if (const auto one = list_of(first), other = list_of(second); one && other) {
    const auto same = [](std::string_view a, std::string_view b) { return same_plain(a, b); };
    if (one->brackets != other->brackets || one->items.size() != other->items.size()) return false;
    if (one->brackets != "{}") return std::ranges::equal(one->items, other->items, same);
    std::vector<std::string_view> left = other->items;
    return std::ranges::all_of(one->items, [&](std::string_view item) {
      const auto match = std::ranges::find_if(left, [&](std::string_view candidate) { return same(item, candidate); });
      return match != left.end() && (left.erase(match), true);
    });
  }
  const Quantity one = quantity_of(first), other = quantity_of(second);
  if (!one.value && !other.value) return !first.empty() && spelling_with_ratio(first) == spelling_with_ratio(second);
  const auto with_sign = [](std::string_view sign, std::string_view words) {
    return std::string(sign).append(" ").append(words);
  };
  return one.value == other.value && may_be_one_unit(with_sign(signs[0], one.unit), with_sign(signs[1], other.unit));
}

}  // namespace

bool same_answer(std::string_view given, std::string_view wanted) {
  if (trim(given) == trim(wanted)) return true;
  if (std::max(given.size(), wanted.size()) > max_answer_letters) return false;
  return same_plain(plain(given), plain(wanted), {unit_sign_in(given), unit_sign_in(wanted)});
}

}  // namespace troupe
