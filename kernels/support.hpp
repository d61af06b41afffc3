#pragma once

#include <algorithm>

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/choice.hpp>
#include <troupe/kernels/cpu/cores.hpp>

/// The implementations of the ops share these helpers.
namespace troupe {

/// Calls body(first, end) for even parts of [0, count), one for each of the kernel_threads() that gets a `grain`.
template <class Body>
void parallel_ranges(std::int64_t count, std::int64_t grain, const Body& body) {
  const std::int64_t threads = kernel_threads();
  at::parallel_for(0, count, std::max({std::int64_t{1}, grain, divide_up(count, threads)}), body);
}

/// Calls body(row) for each row, on as many threads as rows of this `width` are worth.
template <class Body>
void parallel_rows(std::int64_t rows, std::int64_t width, const Body& body) {
  constexpr std::int64_t values_per_thread = 16384;
  parallel_ranges(rows, values_per_thread / std::max<std::int64_t>(1, width), [&](std::int64_t row, std::int64_t end) {
    for (; row < end; ++row) body(row);
  });
}

/// Returns `x` in float32, unless it is wider.
inline at::Tensor widened(const at::Tensor& x) { return x.to(c10::promoteTypes(x.scalar_type(), at::kFloat)); }

}  // namespace troupe
