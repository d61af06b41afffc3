#pragma once

#include <string>
#include <string_view>

namespace troupe {

/// Returns a new random key for the gateway.
std::string make_key();

/// Returns `text` without the secret part of any such key that it holds.
std::string without_keys(std::string_view text);

}  // namespace troupe
