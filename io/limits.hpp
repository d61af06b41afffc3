#pragma once

#include <cstddef>

/// Several readers share these limits on input. docs/limits.md lists all limits.
namespace troupe {

inline constexpr std::size_t max_json_bytes = std::size_t{256} << 20;
/// A value takes up to 50 times the bytes of its text.
inline constexpr std::size_t max_json_values = 5'000'000;
/// Copying and printing a value recurse, so unbounded nesting would overflow the stack.
inline constexpr std::size_t max_json_depth = 200;
/// This limit applies to a safetensors file, and all shards of a model together.
inline constexpr std::size_t max_tensors = 500'000;

/// This number divides the limits that a short input can use up. A fuzzer then takes milliseconds to reach them, so a
/// time-out means work that no limit counts.
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
inline constexpr std::size_t budget_divisor = 256;
#else
inline constexpr std::size_t budget_divisor = 1;
#endif

/// This limits the comparisons and copies for objects that keep the order of their keys. So many take a few seconds.
inline constexpr std::size_t max_json_key_steps = 850'000'000 / budget_divisor;

}  // namespace troupe
