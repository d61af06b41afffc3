#pragma once

#include <troupe/kernels/delta_rule/delta_rule.hpp>

/// These compute the delta rule with the loops in cpu/. No result depends on the number of threads.
namespace troupe::cpu {

ForestDeltaRule plan_delta_rule(std::span<const Segment> segments, DeltaShape shape);
at::Tensor cached_delta_rule(const DeltaInput& input, const DeltaStates& states, const PagedBatch& batch,
                             DeltaShape shape);

}  // namespace troupe::cpu
