#include <algorithm>
#include <cmath>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/scheduler.hpp>
#include <troupe/io/error.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

double kv_page_mib(const ModelSpec& spec, const RunConfig& config) {
  const std::int64_t values =
      2 * std::ssize(spec.layers) * spec.attention.kv_heads * spec.attention.head_dim * page_tokens;
  return static_cast<double>(values * c10::elementSize(sampler_type(config))) / (1 << 20);
}

double kv_sequence_mib(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt) {
  const std::int64_t pages = pages_for(longest_prompt) + pages_for(config.rollout.max_new_tokens);
  return static_cast<double>(pages) * kv_page_mib(spec, config);
}

void require_one_sequence(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt) {
  const double needed = kv_sequence_mib(spec, config, longest_prompt);
  if (config.rollout.kv_cache_mib >= needed) return;
  throw InputError("{}: rollout.kv_cache_mib is {}, too little for one sequence of {} + {} tokens. Raise it to {}",
                   config.source, config.rollout.kv_cache_mib, longest_prompt, config.rollout.max_new_tokens,
                   std::ceil(needed));
}

std::int64_t kv_pages(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt, bool has_tools) {
  require_one_sequence(spec, config, longest_prompt);
  const std::int64_t one_sequence = pages_for(longest_prompt) + pages_for(config.rollout.max_new_tokens);
  const auto affordable = static_cast<std::int64_t>(config.rollout.kv_cache_mib / kv_page_mib(spec, config));
  // More than every sequence that runs or waits for a tool can fill would only be address space.
  const std::int64_t waiting = has_tools ? std::min(affordable, samples_in_flight(config)) : 0;
  return std::min(affordable, one_sequence * (config.rollout.max_sequences + waiting + 1));
}

}  // namespace troupe
