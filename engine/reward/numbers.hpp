#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <troupe/engine/reward/fraction.hpp>

namespace troupe {

/// A number in running text. It is exact at any length.
struct Number {
  bool operator==(const Number&) const = default;

  /// The value is unset for a power, a root or the like, which would take algebra.
  std::optional<Fraction> value;
  /// This is how a term without a value is written, without spaces and opening braces.
  std::string spelling;
};

/// Returns the last number in `text`, with all of the fraction, power, root or ratio that it ends.
std::optional<Number> last_number(std::string_view text);

/// In "1234,567" and "0,125" the comma parts no thousands.
inline bool may_lead_thousands(std::string_view digits) {
  return !digits.empty() && digits.size() <= 3 && digits.front() != '0';
}

}  // namespace troupe
