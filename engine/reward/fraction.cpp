#include <algorithm>
#include <vector>

#include <troupe/engine/reward/fraction.hpp>
#include <troupe/engine/reward/numbers.hpp>

namespace troupe {
namespace {

using Decimal = Fraction::Decimal;

// It bounds an exponent and each part of a mixed number, so that they fit 64 bits.
constexpr std::size_t max_small_digits = 9;

Decimal tidied(Decimal number) {
  number.digits.erase(0, number.digits.find_first_not_of('0'));
  if (number.digits.empty()) return {};
  for (; number.digits.back() == '0'; ++number.exponent) number.digits.pop_back();
  return number;
}

Decimal product(const Decimal& a, const Decimal& b) {
  std::vector<int> columns(a.digits.size() + b.digits.size());
  for (std::size_t i = 0; i < a.digits.size(); ++i) {
    for (std::size_t j = 0; j < b.digits.size(); ++j) columns[i + j + 1] += (a.digits[i] - '0') * (b.digits[j] - '0');
  }
  std::string digits(columns.size(), '0');
  int carry = 0;
  for (std::size_t i = columns.size(); i-- > 0; carry /= 10) {
    carry += columns[i];
    digits[i] = static_cast<char>('0' + carry % 10);
  }
  return tidied({a.negative != b.negative, std::move(digits), a.exponent + b.exponent});
}

std::optional<std::int64_t> small_whole(const Decimal& number) {
  const auto zeros = static_cast<std::size_t>(number.exponent);
  if (number.negative || number.exponent < 0 || number.digits.size() + zeros > max_small_digits) return std::nullopt;
  return std::stoll('0' + number.digits + std::string(zeros, '0'));
}

/// Each method takes what it reads. After one that gives nothing, the rest is of no use.
class Reader {
 public:
  explicit Reader(std::string_view text) : rest_(text) {}

  std::optional<Fraction> whole_text() {
    const bool negative = sign();
    std::optional<Fraction> value = ratio();
    if (value && !at_end()) value = mixed(*value);
    if (!value || !at_end() || value->denominator.digits.empty()) return std::nullopt;
    value->numerator = product(value->numerator, {negative, "1"});
    return value;
  }

 private:
  bool at_end() { return take("") && rest_.empty(); }

  /// Skips any spaces, and takes `word` if it comes next.
  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(' ')));
    return take_at_once(word);
  }

  bool take_at_once(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  bool sign() { return !take("+") && take("-"); }

  std::size_t digits_at(std::size_t first) const {
    return std::min(rest_.size(), rest_.find_first_not_of("0123456789", first)) - first;
  }

  std::string digits(std::size_t most = std::string_view::npos) {
    const std::string run(rest_.substr(0, std::min(most, digits_at(0))));
    rest_.remove_prefix(run.size());
    return run;
  }

  std::optional<std::int64_t> power() {
    const bool braced = take("{"), negative = sign();
    const std::string run = digits();
    if (run.empty() || run.size() > max_small_digits || (braced && !take("}"))) return std::nullopt;
    return negative ? -std::stoll(run) : std::stoll(run);
  }

  std::optional<Decimal> decimal() {
    Decimal number{sign()};
    take("");
    number.digits = digits();
    const bool grouped = may_lead_thousands(number.digits);
    while (grouped && rest_.starts_with(',') && digits_at(1) == 3 && take(",")) number.digits += digits();
    if (take_at_once(".")) {
      const std::string fraction = digits();
      number.digits += fraction;
      number.exponent = -std::ssize(fraction);
    }
    if (number.digits.empty()) return std::nullopt;
    const bool letter = take_at_once("e") || take_at_once("E");
    if (letter || take("\\times") || take("\\cdot")) {
      const auto exponent = letter || take("10^") ? power() : std::nullopt;
      if (!exponent) return std::nullopt;
      number.exponent += *exponent;
    }
    return tidied(std::move(number));
  }

  /// Reads an argument of \frac, which is a number in braces or one digit.
  std::optional<Decimal> argument() {
    if (!take("{")) return digits_at(0) > 0 ? std::optional(tidied({false, digits(1)})) : std::nullopt;
    std::optional<Decimal> number = decimal();
    return take("}") ? std::move(number) : std::nullopt;
  }

  std::optional<Fraction> ratio() {
    const bool latex = take("\\frac");
    const std::optional<Decimal> above = latex ? argument() : decimal();
    if (!above) return std::nullopt;
    if (!latex && !take("/")) return Fraction{*above};
    const std::optional<Decimal> below = latex ? argument() : decimal();
    return below ? std::optional(Fraction{*above, *below}) : std::nullopt;
  }

  std::optional<Fraction> mixed(const Fraction& start) {
    const std::optional<Fraction> rest = rest_.starts_with('+') ? std::nullopt : ratio();
    if (!rest || start.denominator != Fraction().denominator) return std::nullopt;
    const auto whole = small_whole(start.numerator), above = small_whole(rest->numerator);
    const auto below = small_whole(rest->denominator);
    if (!whole || !above || !below || *above == 0 || *above >= *below) return std::nullopt;
    return Fraction{tidied({false, std::to_string(*whole * *below + *above)}), rest->denominator};
  }

  std::string_view rest_;
};

}  // namespace

std::optional<Fraction> Fraction::parse(std::string_view text) { return Reader(text).whole_text(); }

bool Fraction::operator==(const Fraction& other) const {
  return product(numerator, other.denominator) == product(other.numerator, denominator);
}

}  // namespace troupe
