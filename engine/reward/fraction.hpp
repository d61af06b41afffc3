#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace troupe {

/// A rational number that is exact at any length. Comparing two takes time in the square of their digits.
struct Fraction {
  /// Digits times a power of ten. There is no zero at either end of them, so 0 has none.
  struct Decimal {
    bool operator==(const Decimal&) const = default;

    bool negative = false;
    std::string digits;
    std::int64_t exponent = 0;
  };

  /// Parses the whole text, which may be written as -1,234.5, 2e3, 2 \times 10^3, 3/4, -\frac{3}{4}, \frac34,
  /// 1\frac{1}{2} or 1 1/2.
  static std::optional<Fraction> parse(std::string_view text);

  /// Compares the values, and not their spelling.
  bool operator==(const Fraction& other) const;

  Decimal numerator, denominator{false, "1"};
};

}  // namespace troupe
