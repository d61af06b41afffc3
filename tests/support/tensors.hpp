#pragma once

#include <ATen/Context.h>
#include <ATen/Functions.h>

namespace troupe::test {

/// Returns the largest difference, as a fraction of the largest expected value.
inline double relative_error(const at::Tensor& got, const at::Tensor& expected) {
  const auto wanted = expected.to(at::kDouble);
  return got.to(at::kDouble).sub(wanted).abs().max().div(wanted.abs().max().clamp_min(1e-30)).item<double>();
}

inline std::int64_t random_int(std::int64_t low, std::int64_t high) {
  return at::randint(low, high + 1, {1}, at::kLong).item<std::int64_t>();
}

}  // namespace troupe::test
