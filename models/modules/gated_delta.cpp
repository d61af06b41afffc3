#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

at::Tensor GatedDelta::forward(const Pass& pass, const Recomputable& x) const {
  const std::int64_t heads = shape.value_heads;
  const Tensors parts =
      pass.linear(input, x).split_with_sizes({shape.qkv_width(), shape.value_width(), heads, heads}, 1);
  const auto beta = activate(Activation::sigmoid, parts[2].to(at::kFloat));
  const auto steps = activate(Activation::softplus, parts[3].to(at::kFloat).add(pass.parameter(step_bias)));
  const auto log_decay = steps.mul(pass.parameter(log_rate).exp().neg());
  const auto read = pass.recur(*this, {parts[0], pass.parameter(filter), log_decay, beta});
  // Where the rule has taken a copy of its input, this view would be all that keeps the projection.
  const auto gate = pass.splits_rows() ? parts[1].contiguous() : parts[1];
  return activate(Activation::silu, gate, norm.forward(pass, read.view({-1, shape.value_dim})).view_as(read));
}

Footprint GatedDelta::footprint(Recompute /*recompute*/) const {
  const std::int64_t qkv = shape.qkv_width(), values = shape.value_width();
  const std::int64_t matrices = shape.matrix_values() / DeltaShape::chunk_rows;
  return {.saved = qkv + 4 * values + matrices,
          .working = 2 * qkv + 2 * values + matrices,
          .gpu_floats = 7 * qkv + 16 * values + 5 * matrices + 10 * DeltaShape::chunk_rows * shape.value_heads};
}

}  // namespace troupe
