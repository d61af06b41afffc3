#include <cmath>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include <troupe/kernels/experts/experts.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {
namespace {

/// Takes [rows, heads, size] of each, with the rotated part first in queries and keys. Returns that shape too.
at::Tensor attend(const LatentAttention& module, const Pass& pass, HeadShape shape, const at::Tensor& queries,
                  const at::Tensor& keys, const at::Tensor& values) {
  const auto padded = [&](const at::Tensor& x) { return at::constant_pad_nd(x, {0, shape.head_dim - x.size(2)}); };
  // The kernels divide the scores by the root of head_dim.
  const at::Tensor qkv =
      at::cat({padded(queries.mul(module.scale * std::sqrt(shape.head_dim))), padded(keys), padded(values)}, 1);
  const Attention inner{.shape = shape, .state_index = module.state_index};
  return pass.attend(inner, rope(qkv.flatten(1), pass.angles(0).cos, pass.angles(0).sin, shape))
      .unflatten(1, {shape.heads, shape.head_dim});
}

/// Multiplies each head of `x` [rows, heads, size] by its own of the matrices.
at::Tensor by_head(const at::Tensor& x, const at::Tensor& matrices) {
  const std::int64_t rows = x.size(0), heads = x.size(1);
  const at::Tensor ends = at::arange(rows, rows * heads + 1, rows, x.options().dtype(at::kInt));
  return grouped_product(x.transpose(0, 1).flatten(0, 1), matrices, ends).unflatten(0, {heads, rows}).transpose(0, 1);
}

/// The module's `latent_up`, as a sampler applies it. An adapter stays a term of its own, since adding it to a matrix
/// in bfloat16 would round it away.
class AbsorbedProjection {
 public:
  AbsorbedProjection(const LatentAttention& module, const Pass& pass) {
    const auto halves_of = [&](int matrix) {
      return pass.parameter(matrix)
          .unflatten(0, {module.heads, -1})
          .split_with_sizes({module.key_dim, module.value_dim}, 1);
    };
    matrix_ = halves_of(module.latent_up.weight);
    for (const Adapter& adapter : pass.spec().parameters[module.latent_up.weight].adapters) {
      up_ = halves_of(adapter.up);
      down_ = pass.parameter(adapter.down).mul(pass.spec().adapter_scale);
    }
  }

  at::Tensor queries_of(const at::Tensor& x) const {
    const at::Tensor base = by_head(x, matrix_[0]);
    return down_.defined() ? base.add(for_all_heads(by_head(x, up_[0]), down_)) : base;
  }

  at::Tensor results_of(const at::Tensor& x) const {
    const at::Tensor base = by_head(x, matrix_[1].mT());
    return down_.defined() ? base.add(by_head(for_all_heads(x, down_.t()), up_[1].mT())) : base;
  }

 private:
  static at::Tensor for_all_heads(const at::Tensor& x, const at::Tensor& matrix) {
    return by_head(x.flatten(0, 1).unsqueeze(1), matrix.unsqueeze(0)).reshape({x.size(0), x.size(1), -1});
  }

  /// Both have the part for the keys, and then that for the values.
  Tensors matrix_, up_;
  at::Tensor down_;
};

}  // namespace

at::Tensor LatentAttention::forward(const Pass& pass, const Recomputable& x) const {
  const auto in_halves = [&](const at::Tensor& pairs) {
    return interleaved ? pairs.unflatten(2, {rope_dim / 2, 2}).mT().flatten(2) : pairs;
  };
  const Recomputable compressed = query_down.exists() ? query_norm.forward(pass, pass.linear(query_down, x)) : x;
  const Tensors query =
      pass.linear(input, compressed).unflatten(1, {heads, key_dim + rope_dim}).split_with_sizes({key_dim, rope_dim}, 2);
  const Tensors down = pass.linear(latent_down, x).split_with_sizes({latent_dim, rope_dim}, 1);
  const at::Tensor latent = latent_norm.forward(pass, down[0].contiguous());
  const at::Tensor rotated_query = in_halves(query[1]), rotated_key = in_halves(down[1].unsqueeze(1));

  if (!pass.has_cache()) {
    const Tensors up = pass.linear(latent_up, latent)
                           .unflatten(1, {heads, key_dim + value_dim})
                           .split_with_sizes({key_dim, value_dim}, 2);
    const at::Tensor keys = at::cat({rotated_key.expand({-1, heads, -1}), up[0]}, 2);
    return attend(*this, pass, expanded(), at::cat({rotated_query, query[0]}, 2), keys, up[1])
        .narrow(2, 0, value_dim)
        .flatten(1);
  }
  const AbsorbedProjection up(*this, pass);
  const at::Tensor key = at::cat({rotated_key, latent.unsqueeze(1)}, 2);
  const at::Tensor read =
      attend(*this, pass, absorbed(), at::cat({rotated_query, up.queries_of(query[0])}, 2), key, key);
  return up.results_of(read.narrow(2, rope_dim, latent_dim)).flatten(1);
}

Footprint LatentAttention::footprint(Recompute /*recompute*/) const {
  const std::int64_t qkv = expanded().qkv_width(), result = heads * expanded().head_dim;
  return {.saved = qkv + result + heads * value_dim + (query_down.exists() ? 8 : 2) * latent_dim,
          .working = 3 * qkv + result};
}

}  // namespace troupe
