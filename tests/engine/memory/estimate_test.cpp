#include <catch2/catch_test_macros.hpp>

#include "support/models.hpp"
#include <troupe/engine/memory/estimate.hpp>

using namespace troupe;

TEST_CASE("on a GPU the estimate has the whole KV cache, with room for the episodes that wait for a tool") {
  RunConfig config = completed(test::tiny_run());
  config.model.device = "cuda";
  Workload workload{.spec = test::tiny_model().spec, .prompts = {.longest = 40, .mean = 20}, .last_step = 6};
  const auto cache_mib = [&] { return rollout_memory(config, workload).of("KV cache"); };
  const double without_tools = cache_mib();
  workload.has_episodes = true;
  CHECK(cache_mib() > without_tools);

  config.rollout.kv_cache_mib = without_tools;
  CHECK(cache_mib() <= without_tools);
}
