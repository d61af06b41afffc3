#pragma once

#include <troupe/models/modules/common.hpp>

namespace troupe {

struct Mlp {
  Linear input;
  std::int64_t units = 0;
  Activation activation = Activation::silu;
  /// Whether `input` gives a gate for each unit and then a value, which the activated gate multiplies.
  bool gated = true;

  Recomputable forward(const Pass& pass, const Recomputable& x) const;
  std::vector<int> parameters() const { return {input.weight, input.bias}; }
  void add_state(StateSpec& /*state*/) {}
  Footprint footprint(Recompute recompute) const;
  static bool is_recomputed(Recompute recompute) { return recompute.mlp; }
  static std::int64_t indivisible_heads() { return 0; }
  void keep_share_of(Cut tp_rank) { units = tp_rank.length(units); }
};

}  // namespace troupe
