#include <algorithm>
#include <cmath>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/memory/sizing.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>

namespace troupe {
namespace {

using Kind = MemoryUse::Kind;

constexpr std::int64_t most_sequences = 1024;
// Below about this many rows, a step in bfloat16 takes as long as reading the weights, whatever it computes.
constexpr std::int64_t efficient_sequences = 256;
// With fewer than these, decoding is several times slower than it could be.
constexpr std::int64_t few_sequences = 64;
// A trainer that runs out of memory ends the run, while a smaller cache only slows it down.
constexpr double trainer_margin = 1.2;

}  // namespace

void size_sampler(RunConfig::Rollout& rollout, double spare_mib, double sequence_mib) {
  if (rollout.kv_cache_mib == 0) rollout.kv_cache_mib = std::max(std::floor(spare_mib), std::ceil(sequence_mib));
  if (rollout.max_sequences == 0) {
    rollout.max_sequences =
        std::clamp<std::int64_t>(static_cast<std::int64_t>(rollout.kv_cache_mib / sequence_mib), 1, most_sequences);
  }
}

RunConfig sized_for(RunConfig config, const Workload& workload, const GpuShare& gpu) {
  const double sequence_mib = kv_sequence_mib(workload.spec, config, workload.prompts.longest_of_all());
  RunConfig least = config;
  least.rollout.kv_cache_mib = std::ceil(sequence_mib);
  if (least.rollout.max_sequences == 0) least.rollout.max_sequences = most_sequences;
  const RoleMemory trainer = trainer_memory(least, workload), sampler = rollout_memory(least, workload);
  const bool take_turns = config.cluster.colocate && lists(config.rollout.offload, "kv_cache");
  const double trainer_mib = trainer.of(Kind::device) + (take_turns ? 0 : trainer.of(Kind::turn));
  const double sampler_mib = sampler.of(Kind::device) + sampler.of(Kind::turn) - sampler.of("KV cache");
  const auto spare_mib = [&](double margin) {
    const double trainers_mib = margin * static_cast<double>(gpu.trainers) * trainer_mib;
    return (gpu.free_mib - (1 - usable_share) * gpu.total_mib - trainers_mib) / static_cast<double>(gpu.samplers) -
           sampler_mib;
  };
  const double spare = spare_mib(1), shadow = sampler.of("shadow");
  // Without the second copy, the cache would fit at all, or would at least double.
  if (!config.rollout.update_in_place && spare < few_sequences * sequence_mib && std::abs(spare) < shadow) {
    config.rollout.update_in_place = true;
    return sized_for(config, workload, gpu);
  }
  // The trainer's margin gives way before the sampler is starved.
  const double for_a_few = std::min(spare_mib(1), std::ceil(few_sequences * sequence_mib));
  size_sampler(config.rollout, std::max(spare_mib(trainer_margin), for_a_few), sequence_mib);
  return config;
}

std::string few_in_flight_warning(const RunConfig& config) {
  const std::int64_t each = samples_in_flight(config) / config.rollout.workers;
  if (config.rollout.max_sequences < std::min(each, few_sequences)) {
    return fmt::format(
        "each sampler decodes only {} sequences at once, too few to fill its GPU. Unless rollout.max_sequences asks "
        "for that, its KV cache has too little memory: set cluster.colocate, or give the sampler a GPU of its own",
        config.rollout.max_sequences);
  }
  const std::int64_t wanted = std::min(config.rollout.max_sequences, efficient_sequences);
  if (each >= wanted) return "";
  return fmt::format(
      "each sampler has at most {} sequences in flight, too few to fill its GPU, which has room for {} or more. Raise "
      "trainer.prompts_per_step{}{}",
      each, wanted, config.cluster.colocate ? "" : " or sync.max_staleness",
      config.rollout.workers > 1 ? ", or lower rollout.workers" : "");
}

}  // namespace troupe
