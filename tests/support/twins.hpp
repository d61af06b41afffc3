#pragma once

#include <catch2/catch_test_macros.hpp>
#include <hwy/targets.h>

#include "support/tensors.hpp"
#include <troupe/kernels/autograd.hpp>

namespace troupe::test {

/// Runs `body` for several seeds on each instruction set that this processor has.
inline void each_case(const std::function<void()>& body) {
  const std::int64_t supported = hwy::SupportedTargets();
  for (const std::int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE2}) {
    if ((supported & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    for (int seed = 0; seed < 8; ++seed) {
      CAPTURE(hwy::TargetName(target), seed);
      at::manual_seed(seed);
      body();
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

/// Checks an op's kernel against its twin. In double precision an op is its plain twin, with autograd's own gradients.
/// The fp32 kernel must agree with that.
inline void check_against_twin(const TensorFunction& op, const Tensors& inputs) {
  Tensors single, exact;
  for (const auto& input : inputs) {
    single.push_back(input.clone().requires_grad_());
    exact.push_back(input.to(at::kDouble).requires_grad_());
  }
  const auto got = op(single), expected = op(exact);
  CHECK(relative_error(got, expected) < 1e-5);
  const auto direction = at::randn_like(got);
  got.backward(direction);
  expected.backward(direction.to(at::kDouble));
  for (std::size_t i = 0; i < inputs.size(); ++i) CHECK(relative_error(single[i].grad(), exact[i].grad()) < 2e-5);
}

}  // namespace troupe::test
