#pragma once

#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/delta_rule/delta_rule.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe {

/// What a sampler holds of its sequences, by the modules' `state_index`.
struct CachedState {
  std::vector<KvPages> pages;
  std::vector<DeltaStates> recurrent;
};

/// The new tokens of any number of sequences, end to end, without padding.
struct StepInput {
  std::vector<std::int64_t> tokens, positions;
  /// The logits of these rows are wanted.
  std::vector<std::int64_t> outputs;
  /// Where these are given, their draws will do in place of the logits.
  std::span<const DrawOrder> orders;
};

/// The model's results for a StepInput, on the device. `routes` is as in DeviceInput, and has all rows.
struct StepOutput {
  /// It has either float32 logits [outputs, vocabulary], or what draws_on_host() takes.
  at::Tensor logits, drawn, routes;
};

}  // namespace troupe
