#pragma once

#include <string_view>

namespace troupe {

/// Returns the name of the unit that an answer gives by a sign, such as $ or %, or an empty one if it has none.
std::string_view unit_sign_in(std::string_view answer);

/// Whether the words after two numbers leave them the same quantity. They do if either has none, or if they name one
/// unit, such as "cm^2" and "square centimetres". One may go on, as "cm long" does. No unit is converted into another.
bool may_be_one_unit(std::string_view first, std::string_view second);

}  // namespace troupe
