#pragma once

#include <troupe/models/modules/mlp.hpp>

namespace troupe {

struct RealRows;

/// Chooses each row's experts, and weighs their results. It computes in float32.
struct Router {
  Linear logits;
  std::int64_t experts = 0, top_k = 0;
  /// Without it, the scores are the softmax of the logits.
  bool uses_sigmoid = false;
  /// It is added to the scores only for the choice, and is not trained.
  int bias = no_parameter;
  /// A row chooses within the `top_groups` of these groups of experts whose two best scores have the largest sums.
  std::int64_t groups = 1, top_groups = 1;
  /// Whether the chosen scores are divided by their sum. They are then multiplied by `scale`.
  bool normalizes = true;
  double scale = 1;

  at::Tensor scores(const Pass& pass, const Recomputable& x) const;
  /// Returns [rows, top_k], in rising order.
  at::Tensor choose(const Pass& pass, const at::Tensor& scores) const;
  at::Tensor weights(const at::Tensor& scores, const at::Tensor& choices, const RealRows& balanced) const;
};

/// A mixture of gated MLPs. It has its own last projections, so its block has none.
struct Experts {
  Router router;
  /// Each has the matrices of all experts. The first gives a gate for each unit, and then a value.
  Linear input, output;
  std::int64_t units = 0, width = 0;
  /// Every row goes through this one too, if it has any units. The sigmoid of any `shared_gate` scales its result.
  Mlp shared;
  Linear shared_output, shared_gate;
  /// These are its index among the layers that have experts, and whether it is in the model's last layer, which has
  /// only the rows of a pass's outputs.
  std::int64_t index = 0;
  bool is_last = false;
  /// Whether other ranks have some of the experts.
  bool is_divided = false;

  at::Tensor forward(const Pass& pass, const Recomputable& x) const;
  std::vector<int> parameters() const {
    return {router.logits.weight, router.bias,          input.weight,      output.weight,
            shared.input.weight,  shared_output.weight, shared_gate.weight};
  }
  void add_state(StateSpec& /*state*/) {}
  Footprint footprint(Recompute recompute) const;
  static bool is_recomputed(Recompute recompute) { return recompute.mlp; }
  static std::int64_t indivisible_heads() { return 0; }
  void keep_share_of(Cut tp_rank) {
    units = tp_rank.length(units);
    shared.keep_share_of(tp_rank);
  }
};

}  // namespace troupe
