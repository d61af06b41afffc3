#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

Recomputable Mlp::forward(const Pass& pass, const Recomputable& x) const {
  const auto activated = [this](const Tensors& projected) {
    if (!gated) return activate(activation, projected[0]);
    if (activation == Activation::silu) return swiglu(projected[0]);
    const Tensors halves = projected[0].split_with_sizes({units, units}, 1);
    return activate(activation, halves[0], halves[1]);
  };
  return pass.pointwise(activated, {pass.linear(input, x)});
}

Footprint Mlp::footprint(Recompute recompute) const {
  const std::int64_t values = (gated ? 3 : 2) * units;
  return {.saved = values - (recompute.norms ? units : 0),
          .working = values + (gated && activation != Activation::silu ? 2 * units : 0)};
}

}  // namespace troupe
