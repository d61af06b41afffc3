#include <cctype>
#include <cstdint>

#include <fmt/format.h>

#include <troupe/engine/reward/numbers.hpp>

namespace troupe {
namespace {

/// Reads numbers such as -1,234.50 or 2e3 out of running text.
class NumberScanner {
 public:
  explicit NumberScanner(std::string_view text) : text_(text) {}

  /// The next number as its significant digits and a power of ten.
  std::optional<std::string> next() {
    while (at_ < text_.size() && !digit(at_) && (peek(at_) != '.' || !digit(at_ + 1) || joined(at_))) ++at_;
    if (at_ == text_.size()) return std::nullopt;
    // In "3-4" the minus is no sign.
    const auto follows = [&](std::string_view sign) {
      return text_.substr(0, at_).ends_with(sign) && !joined(at_ - sign.size());
    };
    const bool negative = follows("-") || follows("\u2212");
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
    if (digits.empty()) return "0";
    for (; digits.back() == '0'; ++exponent) digits.pop_back();
    return fmt::format("{}{}e{}", negative ? "-" : "", digits, exponent);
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
  std::size_t at_ = 0;
};

}  // namespace

std::optional<std::string> last_number(std::string_view text) {
  NumberScanner scanner(text);
  std::optional<std::string> last;
  while (auto number = scanner.next()) last = std::move(number);
  return last;
}

}  // namespace troupe
