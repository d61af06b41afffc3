#pragma once

#include <string>

#include <troupe/engine/memory/census.hpp>
#include <troupe/engine/memory/estimate.hpp>
#include <troupe/models/recordings.hpp>

/// These functions work out what `auto` comes to for the settings that depend on the memory at hand.
namespace troupe {

/// A run is planned to fill this fraction of a memory. The rest is for CUDA's own needs, for fragmentation, and for
/// what the estimate is off by.
inline constexpr double usable_share = 0.9;

/// Fills in both keys where they are `auto`, for a sampler that can spend `spare_mib` on sequences of `sequence_mib`.
/// The cache always holds one sequence.
void size_sampler(RunConfig::Rollout& rollout, double spare_mib, double sequence_mib);

/// Returns `config` with both keys filled in for the samplers on this GPU, after the needs of any trainers there.
/// A trainer gets 1.2 times its estimate, without what it offloads under cluster.colocate. It gives up the extra fifth
/// if the cache would hold fewer than 64 sequences.
RunConfig sized_for(RunConfig config, const Workload& workload, const GpuShare& gpu);

/// Returns a warning if each sampler gets too few sequences to use its GPU well, and else an empty string. That is
/// so with room for fewer than 64, or with fewer than 256 although there is room. `config` must be sized.
std::string few_in_flight_warning(const RunConfig& config);

/// Returns trainer.micro_batch_tokens for a host with this much memory.
std::int64_t micro_batch_size(RunConfig config, const Workload& workload, double host_mib);

/// Returns the room for one step's products under rollout.record_mib. It is none unless the trainer can replay them.
/// It cannot where the sampler's products could differ from its own, or in a deterministic run, whose rounding would
/// then depend on what was recorded. On a GPU or under colocation, memory is too short: a step of 131,072 tokens of a
/// 1.5B model would need 160 GiB.
RecordingSize recording_size(const RunConfig& config, const Workload& workload, double host_mib);

}  // namespace troupe
