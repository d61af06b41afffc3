#include <algorithm>
#include <cctype>
#include <cstdint>

#include <troupe/engine/reward/numbers.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

/// Reads numbers such as -1,234.50 or 2e3 out of running text.
class NumberScanner {
 public:
  explicit NumberScanner(std::string_view text) : text_(text) {}

  /// These return where the digits of the number that next() gave last begin and end.
  std::size_t begin() const { return begin_; }
  std::size_t end() const { return at_; }

  std::optional<Fraction::Decimal> next() {
    while (at_ < text_.size() && !digit(at_) && (peek(at_) != '.' || !digit(at_ + 1) || joined(at_))) ++at_;
    if (at_ == text_.size()) return std::nullopt;
    begin_ = at_;
    // In "3-4" the minus is no sign.
    const auto follows = [&](std::string_view sign) {
      return text_.substr(0, at_).ends_with(sign) && !joined(at_ - sign.size());
    };
    const bool negative = follows("-") || follows("\u2212") || follows("-$") || follows("-\\$");
    std::string digits = run_of_digits();
    const bool grouped = may_lead_thousands(digits);
    while (grouped && peek(at_) == ',' && digit(at_ + 1) && digit(at_ + 2) && digit(at_ + 3) && !digit(at_ + 4)) {
      ++at_;
      digits += run_of_digits();
    }
    std::int64_t exponent = 0;
    if (peek(at_) == '.' && digit(at_ + 1)) {
      ++at_;
      const std::string fraction = run_of_digits();
      digits += fraction;
      exponent -= std::ssize(fraction);
    }
    exponent += power_of_ten();
    digits.erase(0, digits.find_first_not_of('0'));
    if (digits.empty()) return Fraction::Decimal();
    for (; digits.back() == '0'; ++exponent) digits.pop_back();
    return Fraction::Decimal{negative, std::move(digits), exponent};
  }

 private:
  unsigned char peek(std::size_t at) const { return at < text_.size() ? text_[at] : '\0'; }
  bool digit(std::size_t at) const { return std::isdigit(peek(at)) != 0; }
  bool joined(std::size_t at) const { return std::isalnum(peek(at - 1)) != 0 || peek(at - 1) == '.'; }

  std::string run_of_digits() {
    const std::size_t first = at_;
    while (digit(at_)) ++at_;
    return std::string(text_.substr(first, at_ - first));
  }

  std::int64_t power_of_ten() {
    const bool signed_power = peek(at_ + 1) == '-' || peek(at_ + 1) == '+';
    const std::size_t first = at_ + (signed_power ? 2 : 1);
    if (std::tolower(peek(at_)) != 'e' || !digit(first)) return 0;
    const std::int64_t sign = peek(at_ + 1) == '-' ? -1 : 1;
    at_ = first;
    const std::string digits = run_of_digits();
    constexpr std::int64_t beyond_any_answer = 1'000'000'000;
    return sign * (digits.size() < 10 ? std::stoll(digits) : beyond_any_answer);
  }

  std::string_view text_;
  std::size_t begin_ = 0, at_ = 0;
};

/// Whether a number that follows `before` is the power of a unit or a variable, as in cm^2.
bool is_power_of_word(std::string_view before) {
  if (before.ends_with('{')) before.remove_suffix(1);
  if (!before.ends_with('^')) return false;
  before.remove_suffix(1);
  if (before.ends_with('}')) before.remove_suffix(1);
  return !before.empty() && std::isalpha(static_cast<unsigned char>(before.back())) != 0;
}

/// Returns the term of several parts that `text` ends with, if any.
std::optional<std::string> last_term(std::string_view text) {
  static const Regex term(R"((?x) (?<![\w.]) ( [-\x{2212}]? (?:
        (?:(?&N)\h?)? \\[dt]?frac (?: \d\d | \{ (?:[^{}]|\{[^{}]*\})* \} (?: \d | \{ \h* (?:\\sqrt\{)? -?(?&N) ) )
      | (?: (?:\d+\h)? (?&N) | \([^()]*\) ) (?: \h*(?:/|\x{F7}|\\div)\h* \(? -?(?&N) )+
      | (?: (?&N) (?: \h*(?:\\times|\\cdot)\h*10 )? | \([^()]*\) ) (?: \h*\^\h* | \*\*(?=\d) | \h\*\*\h ) [{(]? -?(?&N)
      | (?&N) (?&POWER)
      | (?&N) (?: :\d+ )+
      | (?:(?&N)\h*)? (?: \\sqrt(?:\[\d+\])?\{? | \x{221A} | sqrt\( ) (?&N) (?: [})]?\h*/\h*(?&N) )?
      | (?:(?&N)\h*)? (?:\\pi|\x{03C0}) \h*/\h* (?&N)
      | (?&N) \h* (?:\\pi|\x{03C0}) ) ) \z
      (?(DEFINE) (?<N> \d++ (?:,\d{3})*+ (?:\.\d++)? ) (?<POWER> [\x{B2}\x{B3}\x{B9}\x{2070}-\x{207F}]+ | \^\{?[a-z] ) ))");
  const std::string valid = to_valid_utf8(text);
  const auto found = term.extract(valid);
  return found ? std::optional(std::string(*found)) : std::nullopt;
}

/// LaTeX has three more ways to part thousands.
std::string with_plain_commas(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const bool follows_digit = !plain.empty() && std::isdigit(static_cast<unsigned char>(plain.back())) != 0;
    const std::size_t comma = text.starts_with("{,}") || text.starts_with(",\\!") ? 3 : text.starts_with("\\,") ? 2 : 0;
    plain += follows_digit && comma > 0 ? ',' : text.front();
    text.remove_prefix(follows_digit && comma > 0 ? comma : 1);
  }
  return plain;
}

Number number_of(std::string term) {
  for (const auto& [from, to] : {std::pair<std::string_view, std::string_view>("\u2212", "-"),
                                 {"\\dfrac", "\\frac"},
                                 {"\\tfrac", "\\frac"},
                                 {"**", "^"},
                                 {"\u03C0", "\\pi"}}) {
    if (const std::size_t at = term.find(from); at != std::string::npos) term.replace(at, from.size(), to);
  }
  // The term ends with its last digit, before any closing brace.
  const bool is_open = std::ranges::count(term, '{') > std::ranges::count(term, '}');
  if (term.starts_with("\\frac")) std::erase(term, ' ');
  if (auto value = Fraction::parse(is_open ? term + '}' : term)) return {std::move(value)};
  // Closing braces stay, since they may part two runs of digits.
  std::erase_if(term, [](char c) { return c == ' ' || c == '{'; });
  return {std::nullopt, std::move(term)};
}

}  // namespace

std::optional<Number> last_number(std::string_view written) {
  const std::string plain = with_plain_commas(written);
  const std::string_view text = plain;
  NumberScanner scanner(text);
  std::optional<Fraction::Decimal> last;
  std::size_t end = 0;
  while (auto number = scanner.next()) {
    if (is_power_of_word(text.substr(0, scanner.begin()))) continue;
    last = std::move(number);
    end = scanner.end();
  }
  if (!last) return std::nullopt;
  const std::string_view rest = text.substr(end), after = rest.substr(rest.starts_with(' ') ? 1 : 0);
  for (const std::string_view pi : {"\\pi", "\u03C0"}) {
    if (after.starts_with(pi)) end += rest.size() - after.size() + pi.size();
  }
  static const Regex power(R"(\A(?:[\x{B2}\x{B3}\x{B9}\x{2070}-\x{207F}]+|\^\{?[a-z]))");
  const std::string next = to_valid_utf8(rest.substr(0, 32));
  end += power.extract(next).value_or("").size();
  // This bounds the search. No answer is a longer term.
  constexpr std::size_t max_term_bytes = 120;
  const std::size_t first = end - std::min(end, max_term_bytes);
  if (auto term = last_term(text.substr(first, end - first))) return number_of(std::move(*term));
  return Number{Fraction{std::move(*last)}};
}

}  // namespace troupe
