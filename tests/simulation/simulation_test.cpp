

#include <catch2/catch_test_macros.hpp>

#include "simulate.hpp"
#include <troupe/io/host.hpp>

using namespace troupe;
using namespace troupe::simulation;

namespace {

/// TROUPE_SEEDS is "7" or "0-99999".
std::pair<std::uint64_t, std::uint64_t> seeds() {
  const std::string text = environment("TROUPE_SEEDS");
  if (text.empty()) return {0, 1999};
  return {std::stoull(text), std::stoull(text.substr(text.find('-') + 1))};
}

}  // namespace

TEST_CASE("a simulated job keeps its invariants under every fault, and finishes once they end") {
  const auto [first, last] = seeds();
  Result all;
  for (std::uint64_t seed = first; seed <= last; ++seed) {
    INFO("replay it with TROUPE_SEEDS=" << seed);
    Scenario scenario = scenario_of(seed);
    Result result;
    REQUIRE_NOTHROW(result = simulate(scenario));
    for (const auto count : {&Result::jobs, &Result::lost_samplers, &Result::lost_others, &Result::trainer_restarts,
                             &Result::reroutes, &Result::steps_back}) {
      all.*count += result.*count;
    }
    if (!scenario.config.run.deterministic) continue;
    scenario.faults = 0;
    scenario.config.rollout.workers = 1;
    REQUIRE(simulate(scenario).weights == result.weights);
  }
  // The faults have reached what they are there for.
  const auto count = static_cast<std::int64_t>(last - first + 1);
  CHECK(all.jobs >= count + count / 10);
  CHECK(all.lost_samplers >= count / 2);
  CHECK(all.lost_others >= count / 4);
  CHECK(all.trainer_restarts >= count / 2);
  CHECK(all.reroutes >= count / 100);
  CHECK(all.steps_back >= count / 100);
}

TEST_CASE("a seed of the simulation replays") {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const Result once = simulate(scenario_of(seed)), again = simulate(scenario_of(seed));
    CHECK(std::pair(once.weights, once.seconds) == std::pair(again.weights, again.seconds));
  }
}
