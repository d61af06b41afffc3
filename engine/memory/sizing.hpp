#pragma once

#include <string>

#include <troupe/engine/memory/census.hpp>
#include <troupe/engine/memory/estimate.hpp>

/// What `auto` comes to for rollout.kv_cache_mib, rollout.max_sequences and rollout.update_in_place on a GPU.
namespace troupe {

/// A run is planned to fill this part of a memory. The rest is for CUDA's own needs, for fragmentation, and for what
/// the estimate is off by.
inline constexpr double usable_share = 0.9;

/// Fills in both keys where they are `auto`, for a sampler that can spend `spare_mib` on sequences of `sequence_mib`.
/// The cache always holds one sequence.
void size_sampler(RunConfig::Rollout& rollout, double spare_mib, double sequence_mib);

/// `config` with both keys filled in for the samplers on this GPU, after the needs of any trainers there.
RunConfig sized_for(RunConfig config, const Workload& workload, const GpuShare& gpu);

/// A warning if each sampler gets too few sequences to use its GPU well; else empty. `config` is sized.
std::string few_in_flight_warning(const RunConfig& config);

}  // namespace troupe
