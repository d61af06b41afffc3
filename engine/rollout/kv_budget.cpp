#include <algorithm>
#include <cmath>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/scheduler.hpp>
#include <troupe/io/error.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

namespace {

CacheSize one_sequence(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt) {
  return {pages_for(longest_prompt) + pages_for(config.rollout.max_new_tokens),
          spec.state.recurrent_layers > 0 ? 2 : 0};
}

}  // namespace

double cache_mib(const ModelSpec& spec, const RunConfig& config, CacheSize size) {
  const auto& [paged_layers, heads, recurrent_layers, delta] = spec.state;
  const std::int64_t ranks = config.rollout.tensor_parallel;
  const auto page_bytes = static_cast<double>(2 * paged_layers * divide_up(heads.kv_heads, ranks) * heads.head_dim *
                                              page_tokens * c10::elementSize(sampler_type(config)));
  const auto state_bytes =
      static_cast<double>(recurrent_layers * divide_up(delta.state_values(), ranks) * sizeof(float));
  return (static_cast<double>(size.pages) * page_bytes + static_cast<double>(size.states) * state_bytes) / (1 << 20);
}

double kv_sequence_mib(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt) {
  return cache_mib(spec, config, one_sequence(spec, config, longest_prompt));
}

void grow_default_cache(const ModelSpec& spec, RunConfig& config, std::int64_t longest_prompt) {
  if (double& mib = config.rollout.kv_cache_mib; config.rollout.has_default_cache)
    mib = std::max(mib, std::ceil(kv_sequence_mib(spec, config, longest_prompt)));
}

void require_one_sequence(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt) {
  const double needed = kv_sequence_mib(spec, config, longest_prompt);
  if (config.rollout.kv_cache_mib >= needed) return;
  throw InputError("{}: rollout.kv_cache_mib is {}, too little for one sequence of {} + {} tokens. Raise it to {}{}",
                   config.source, config.rollout.kv_cache_mib, longest_prompt, config.rollout.max_new_tokens,
                   std::ceil(needed), has_agent(config) ? ", or lower agent.max_context_tokens" : "");
}

CacheSize cache_size(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt, bool has_episodes) {
  require_one_sequence(spec, config, longest_prompt);
  const CacheSize one = one_sequence(spec, config, longest_prompt);
  // More than every sequence that runs or waits for its next call can fill would only be address space.
  const std::int64_t most = config.rollout.max_sequences + (has_episodes ? samples_in_flight(config) : 0) + 1;
  const double sequences =
      std::min(config.rollout.kv_cache_mib / cache_mib(spec, config, one), static_cast<double>(most));
  const auto times = [&](std::int64_t count) {
    return static_cast<std::int64_t>(sequences * static_cast<double>(count));
  };
  return {times(one.pages), times(one.states)};
}

}  // namespace troupe
