#pragma once

#include <cstdint>

#include <troupe/kernels/layouts.hpp>

namespace troupe {

struct ModelSpec;
struct RunConfig;

/// A GPU takes this many tokens of prompts in one step, which is enough to keep it busy.
inline constexpr std::int64_t gpu_prefill_tokens = 2048;

/// Returns the memory that so many pages and states take in all layers, on each of a sampler's ranks.
double cache_mib(const ModelSpec& spec, const RunConfig& config, CacheSize size);

/// Returns the memory that the longest prompt and a completion that runs to its limit take together.
double kv_sequence_mib(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt);

/// Raises a CPU's default of rollout.kv_cache_mib to kv_sequence_mib().
void grow_default_cache(const ModelSpec& spec, RunConfig& config, std::int64_t longest_prompt);

/// Throws InputError unless rollout.kv_cache_mib is at least kv_sequence_mib().
void require_one_sequence(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt);

/// Returns the pages and states that rollout.kv_cache_mib buys, in the ratio that the longest sequence needs. Throws
/// InputError unless they hold one such sequence.
CacheSize cache_size(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt,
                     bool has_episodes = false);

}  // namespace troupe
