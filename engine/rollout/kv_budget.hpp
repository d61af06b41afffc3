#pragma once

#include <cstdint>

namespace troupe {

struct ModelSpec;
struct RunConfig;

/// The size of one page in all layers.
double kv_page_mib(const ModelSpec& spec, const RunConfig& config);

/// The size of the pages of the longest prompt and of a completion that runs to its limit.
double kv_sequence_mib(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt);

/// Throws InputError unless rollout.kv_cache_mib holds such a sequence.
void require_one_sequence(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt);

/// The pages that rollout.kv_cache_mib buys. Throws InputError unless they hold one whole sequence.
std::int64_t kv_pages(const ModelSpec& spec, const RunConfig& config, std::int64_t longest_prompt,
                      bool has_tools = false);

}  // namespace troupe
