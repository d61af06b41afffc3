#pragma once

#include <troupe/models/modules/common.hpp>

namespace troupe {

/// Causal softmax attention with grouped KV heads.
struct Attention {
  /// It gives the queries, the keys and the values.
  Linear input;
  HeadShape shape;
  /// They norm each head, in a model that has them.
  Norm query_norm, key_norm;
  /// This is the index of its RoPE among the model's, or -1 for none.
  int rope = -1;
  std::int64_t window = no_window;
  /// Whether a gate of the same size follows each query head in `input`. Its sigmoid scales that head's result.
  bool gated = false;
  /// The scores are multiplied by this, beside being divided by the root of head_dim.
  double scale = 1;
  /// This is its index among the layers that have pages.
  std::int64_t state_index = 0;

  at::Tensor forward(const Pass& pass, const Recomputable& x) const;
  std::vector<int> parameters() const { return {input.weight, input.bias, query_norm.weight, key_norm.weight}; }
  void add_state(StateSpec& state) {
    state_index = state.paged_layers++;
    state.paged = shape;
  }
  Footprint footprint(Recompute recompute) const;
  static bool is_recomputed(Recompute recompute) { return recompute.attention; }
  std::int64_t indivisible_heads() const { return shape.kv_heads; }
  void keep_share_of(Cut tp_rank) {
    shape = {shape.heads / tp_rank.count, shape.kv_heads / tp_rank.count, shape.head_dim};
  }
};

}  // namespace troupe
