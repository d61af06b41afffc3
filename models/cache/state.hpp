#pragma once

#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/delta_rule/delta_rule.hpp>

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
};

/// The model's results for a StepInput, on the device. `routes` is as in DeviceInput, and has all rows.
struct StepOutput {
  at::Tensor values, routes;
};

}  // namespace troupe
