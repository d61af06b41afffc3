#include <ATen/ops/cat.h>

#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

at::Tensor Attention::forward(const Pass& pass, const Recomputable& x) const {
  const auto rotated = [this, pass](const at::Tensor& qkv) {
    return rope < 0 ? qkv : troupe::rope(qkv, pass.angles(rope).cos, pass.angles(rope).sin, shape);
  };
  if (!query_norm.exists() && !gated && scale == 1) return pass.attend(*this, rotated(pass.linear(input, x)));

  const std::int64_t rows = x.value.size(0), dim = shape.head_dim, keys = shape.kv_heads * dim;
  Tensors parts = pass.linear(input, x).split_with_sizes({(gated ? 2 : 1) * shape.heads * dim, keys, keys}, 1);
  at::Tensor gate;
  if (gated) {
    const Tensors halves = parts[0].unflatten(1, {shape.heads, 2, dim}).unbind(2);
    parts[0] = halves[0];
    gate = halves[1].contiguous().view({rows, -1});
  }
  // These copies are all that the backward pass keeps of the projection.
  for (at::Tensor& part : parts) part = part.contiguous();
  const auto prepared = [this, pass, rotated, rows, dim](const Tensors& qkv) {
    const auto by_head = [&](const Norm& norm, const at::Tensor& all) {
      return (norm.exists() ? norm.forward(pass, all.view({-1, dim})) : all).view({rows, -1});
    };
    const at::Tensor queries = by_head(query_norm, qkv[0]);
    return rotated(at::cat({scale == 1 ? queries : queries.mul(scale), by_head(key_norm, qkv[1]), qkv[2]}, 1));
  };
  const at::Tensor attended = pass.attend(*this, pass.pointwise(prepared, std::exchange(parts, {})));
  return gated ? activate(Activation::sigmoid, gate, attended) : attended;
}

Footprint Attention::footprint(Recompute recompute) const {
  const std::int64_t result = shape.heads * shape.head_dim;
  const std::int64_t before_norms =
      query_norm.exists() && !recompute.norms ? result + shape.kv_heads * shape.head_dim : 0;
  return {.saved = shape.qkv_width() + before_norms + (gated ? 3 : 1) * result,
          .working = 2 * shape.qkv_width() + result};
}

}  // namespace troupe
