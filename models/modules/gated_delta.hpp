#pragma once

#include <troupe/models/modules/common.hpp>

namespace troupe {

/// A gated delta net: the rule of kernels/delta_rule, then a norm of each head and a gate.
struct GatedDelta {
  /// It gives the queries, keys and values, then the output's gates, then for each value head the logit of its beta,
  /// and then for each its time step.
  Linear input;
  DeltaShape shape;
  int filter = no_parameter;
  /// A token's log-decay is -exp(log_rate) * softplus(its time step + step_bias).
  int log_rate = no_parameter, step_bias = no_parameter;
  Norm norm;
  /// This is its index among the layers that have a recurrent state.
  std::int64_t state_index = 0;

  Recomputable forward(const Pass& pass, const Recomputable& x) const;
  std::vector<int> parameters() const { return {input.weight, filter, log_rate, step_bias, norm.weight}; }
  void add_state(StateSpec& state) {
    state_index = state.recurrent_layers++;
    state.recurrent = shape;
  }
  Footprint footprint(Recompute recompute) const;
  static bool is_recomputed(Recompute recompute) { return recompute.attention; }
  std::int64_t indivisible_heads() const { return shape.key_heads; }
  void keep_share_of(Cut tp_rank) {
    shape.key_heads /= tp_rank.count;
    shape.value_heads /= tp_rank.count;
  }
};

}  // namespace troupe
