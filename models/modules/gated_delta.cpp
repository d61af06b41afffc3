#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

Recomputable GatedDelta::forward(const Pass& pass, const Recomputable& x) const {
  const std::int64_t heads = shape.value_heads;
  const Tensors parts =
      pass.linear(input, x).split_with_sizes({shape.qkv_width(), shape.value_width(), heads, heads}, 1);
  const auto beta = activate(Activation::sigmoid, parts[2].to(at::kFloat));
  const auto steps = activate(Activation::softplus, parts[3].to(at::kFloat).add(pass.parameter(step_bias)));
  const auto log_decay = steps.mul(pass.parameter(log_rate).exp().neg());
  const auto read = pass.recur(*this, {parts[0], pass.parameter(filter), log_decay, beta});
  // Where the rule has taken a copy of its input, this view would be all that keeps the projection.
  const auto gate = pass.splits_rows() ? parts[1].contiguous() : parts[1];
  const auto gated = [this, pass](const Tensors& in) {
    return activate(Activation::silu, in[0], norm.forward(pass, in[1].view({-1, shape.value_dim})).view_as(in[1]));
  };
  // The activation would keep the norm's output, so it takes a checkpoint to drop that too.
  return pass.recompute().norms ? checkpointed(gated, {gate, read}) : gated({gate, read});
}

Footprint GatedDelta::footprint(Recompute recompute) const {
  const std::int64_t qkv = shape.qkv_width(), values = shape.value_width();
  const std::int64_t matrices = shape.matrix_values() / DeltaShape::chunk_rows;
  return {.saved = qkv + (recompute.norms ? 2 : 4) * values + matrices,
          .working = 2 * qkv + 2 * values + matrices,
          .gpu_floats = 7 * qkv + 16 * values + 5 * matrices + 10 * DeltaShape::chunk_rows * shape.value_heads};
}

}  // namespace troupe
