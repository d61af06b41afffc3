#pragma once

#include <troupe/models/forest_sequences.hpp>

namespace troupe {

/// A forest whose rows are divided evenly among context-parallel ranks. Where rows look at each other, the ranks trade
/// their rows of all heads for all rows of their own heads, as in DeepSpeed-Ulysses. So the kernels are those of one
/// rank.
class SplitSequences final : public Sequences {
 public:
  /// Both arguments must outlive it.
  SplitSequences(std::span<const Segment> segments, Collectives& group) : whole_(segments), group_(group) {}

  at::Tensor attend(const Attention& module, const Recomputable& qkv) override;
  at::Tensor recur(const GatedDelta& module, const DeltaInput& input) override;

 private:
  /// Returns all rows of this rank's columns of each of `parts`, side by side.
  at::Tensor to_heads(Tensors parts) const;
  at::Tensor to_rows(const at::Tensor& result) const;
  at::Tensor exchange(const at::Tensor& rows) const;

  ForestSequences whole_;
  Collectives& group_;
};

}  // namespace troupe
