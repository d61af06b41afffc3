#pragma once

#include <concepts>

namespace troupe {

/// Returns how many parts of that size it takes to hold `whole`, which is not negative.
constexpr auto divide_up(std::integral auto whole, std::integral auto part) { return (whole + part - 1) / part; }

}  // namespace troupe
