#pragma once

#include <variant>

#include <troupe/models/modules/attention.hpp>
#include <troupe/models/modules/experts.hpp>
#include <troupe/models/modules/gated_delta.hpp>
#include <troupe/models/modules/latent_attention.hpp>
#include <troupe/models/modules/mlp.hpp>

namespace troupe {

/// Each kind of module has these members:
///
/// - forward() takes normed rows [rows, width], and returns what the block's last projection takes.
/// - parameters() lists those that it uses, where an entry may be `no_parameter`.
/// - add_state() adds what a sampler has to hold for it, and notes where that is.
/// - footprint() is for the memory estimate, and is_recomputed() for activation checkpointing.
/// - indivisible_heads() is what the number of tensor-parallel ranks has to divide, or 0. keep_share_of() leaves it the
///   heads or units of one such rank.
using Module = std::variant<Attention, LatentAttention, GatedDelta, Mlp, Experts>;

/// Computes x + scale * post_norm(output(module(norm(x)))). Activation checkpointing never repeats a layer's `output`.
///
/// A tensor-parallel rank has some of the module's heads or units. So all from `norm` to `output` is its own term of a
/// sum, and the ranks meet once in each direction.
struct Block {
  Norm norm;
  Module module;
  /// A block of experts has no such projection.
  Linear output;
  /// Few families have these two.
  Norm post_norm;
  double scale = 1;

  /// If `rows` is defined, only those are returned.
  at::Tensor forward(const Pass& pass, const Recomputable& x, const at::Tensor& rows) const;
  std::vector<int> parameters() const;
  /// Returns what the block keeps, unless its whole layer is recomputed.
  Footprint footprint(std::int64_t width, Recompute recompute) const;
};

/// A layer's first block is the only one in which a row looks at others.
struct Layer {
  std::vector<Block> blocks;

  at::Tensor forward(const Pass& pass, const at::Tensor& x, const at::Tensor& rows) const;
};

}  // namespace troupe
