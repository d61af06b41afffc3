#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <troupe/engine/reward/fraction.hpp>

namespace troupe {

/// A number in running text. It is exact at any length.
struct Number {
  bool operator==(const Number&) const = default;

  /// Nothing for a power, a root or the like, whose value would take algebra.
  std::optional<Fraction> value;
  /// How such a term is written, without spaces and opening braces.
  std::string spelling;
};

/// The last number in `text`, with all of the fraction, power, root or ratio that it ends.
std::optional<Number> last_number(std::string_view text);

/// In "1234,567" and "0,125" the comma parts no thousands.
inline bool may_lead_thousands(std::string_view digits) {
  return !digits.empty() && digits.size() <= 3 && digits.front() != '0';
}

}  // namespace troupe
