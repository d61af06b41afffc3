#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

at::Tensor Mlp::forward(const Pass& pass, const Recomputable& x) const {
  const at::Tensor projected = pass.linear(input, x);
  if (!gated) return activate(activation, projected);
  if (activation == Activation::silu) return swiglu(projected);
  const Tensors halves = projected.split_with_sizes({units, units}, 1);
  return activate(activation, halves[0], halves[1]);
}

Footprint Mlp::footprint(Recompute /*recompute*/) const {
  const std::int64_t values = (gated ? 3 : 2) * units;
  return {.saved = values, .working = values + (gated && activation != Activation::silu ? 2 * units : 0)};
}

}  // namespace troupe
