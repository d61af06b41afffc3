#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace troupe {

/// The last number in `text`, in a form that is the same for all spellings of it, and exact at any length.
std::optional<std::string> last_number(std::string_view text);

/// In "1234,567" and "0,125" the comma parts no thousands.
inline bool may_lead_thousands(std::string_view digits) {
  return !digits.empty() && digits.size() <= 3 && digits.front() != '0';
}

}  // namespace troupe
