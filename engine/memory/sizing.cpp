#include <algorithm>
#include <cmath>

#include <troupe/engine/cluster/scheduler_task.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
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

/// Counts the tokens of a group whose completions all run to their limit.
std::int64_t group_tokens(const RunConfig& config, const Workload& workload) {
  if (is_supervised_learning(config)) return workload.prompts.longest;
  return workload.prompts.longest + config.algorithm.group_size * config.rollout.max_new_tokens;
}

}  // namespace

std::int64_t micro_batch_size(RunConfig config, const Workload& workload, double host_mib) {
  // A CPU is no faster with more than `enough` tokens, unless that would split a group and so repeat its prompt.
  constexpr std::int64_t least = 256, enough = 1024, most = 4096;
  std::int64_t& tokens = config.trainer.micro_batch_tokens;
  if (tokens > 0) return tokens;
  if (uses_gpu(config)) return most;
  const std::int64_t wanted = workload.has_episodes ? most : std::clamp(group_tokens(config, workload), enough, most);
  // The result of a deterministic run must not depend on the host, and other hosts' memory is not known here.
  if (config.run.deterministic || !config.cluster.hosts.empty() || this_task()) return wanted;
  for (tokens = wanted; tokens / 2 >= least; tokens /= 2) {
    const MemoryEstimate estimate(config, workload);
    if ((config.cluster.is_one_process ? estimate.one_process : estimate.fullest_host) <= usable_share * host_mib)
      break;
  }
  return tokens;
}

RecordingSize recording_size(const RunConfig& config, const Workload& workload, double host_mib) {
  const ModelSpec& spec = workload.spec;
  // There the same tokens can round differently in two prompts, and so go to other experts than the recorded ones.
  const bool routes_vary = spec.routing.layers > 0 && spec.state.recurrent_layers > 0;
  if (!can_replay(config) || routes_vary) return {};
  const double model_mib = static_cast<double>(spec.parameter_count() * sizeof(float)) / (1 << 20);
  const double left_mib = std::max(0.0, usable_share * host_mib - MemoryEstimate(config, workload).one_process);
  const double mib = config.rollout.record_mib.value_or(std::min(std::max(2048.0, 4 * model_mib), left_mib / 2));
  const std::int64_t groups = config.trainer.prompts_per_step, rows = groups * group_tokens(config, workload);
  const RecordingSize step{rows, rows - groups * workload.prompts.longest};
  // An episode's length is not known, and dynamic sampling draws more groups than a step has.
  const double steps =
      std::min(mib / step.mib(spec), workload.has_episodes || config.algorithm.dynamic_sampling == true ? 8.0 : 1.0);
  const auto scaled = [&](std::int64_t count) {
    return static_cast<std::int64_t>(std::min(steps * static_cast<double>(count), 1e9));
  };
  return {scaled(step.rows), scaled(step.outputs)};
}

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
  // The logits get room for as many sequences as the whole GPU could hold.
  size_sampler(least.rollout, gpu.total_mib, sequence_mib);
  least.rollout.kv_cache_mib = std::ceil(sequence_mib);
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
