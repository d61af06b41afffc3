#pragma once

#include <map>

#include <troupe/kernels/attention/attention.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

/// Whole sequences, as the paths of a forest. It plans each kernel when the first layer needs it.
class ForestSequences final : public Sequences {
 public:
  /// `segments` must outlive it.
  explicit ForestSequences(std::span<const Segment> segments) : segments_(segments) {}

  at::Tensor attend(const Attention& module, const Recomputable& qkv) override {
    ForestAttention& attention = by_window_[module.window];
    if (!attention) attention = plan_forest_attention(segments_, module.shape, qkv.value.options(), module.window);
    return attention(qkv);
  }

  at::Tensor recur(const GatedDelta& module, const DeltaInput& input) override {
    if (!delta_rule_) delta_rule_ = plan_delta_rule(segments_, module.shape, input.qkv.options());
    return delta_rule_(input);
  }

 private:
  std::span<const Segment> segments_;
  std::map<std::int64_t, ForestAttention> by_window_;
  ForestDeltaRule delta_rule_;
};

}  // namespace troupe
