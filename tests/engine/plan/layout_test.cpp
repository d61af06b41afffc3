#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/refusals.hpp"
#include "support/specs.hpp"
#include <troupe/engine/plan/layout.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("a layout is accepted only where its ranks divide the heads and the experts") {
  const ModelSpec spec = test::small_spec("qwen3_moe", false,
                                          {{"num_attention_heads", 12},
                                           {"num_key_value_heads", 4},
                                           {"num_experts", 6},
                                           {"num_experts_per_tok", 2},
                                           {"moe_intermediate_size", 8}});
  for (std::int64_t ranks = 1; ranks <= 12; ++ranks) {
    const auto accepts = [&](const auto& change) {
      RunConfig config;
      change(config);
      return test::refusal([&] { check_layout(config, spec); }) == "it was accepted";
    };
    CAPTURE(ranks);
    CHECK(accepts([&](RunConfig& c) { c.trainer.tensor_parallel = ranks; }) == (4 % ranks == 0));
    CHECK(accepts([&](RunConfig& c) { c.rollout.tensor_parallel = ranks; }) == (4 % ranks == 0));
    CHECK(accepts([&](RunConfig& c) { c.trainer.expert_parallel = ranks; }) == (6 % ranks == 0));
    CHECK(accepts([&](RunConfig& c) { c.trainer.context_parallel = ranks; }) == (4 % ranks == 0 || ranks == 12));
    CHECK(accepts([&](RunConfig& c) {
            c.trainer.tensor_parallel = 2;
            c.trainer.context_parallel = ranks;
          }) == (2 % ranks == 0 || ranks == 6));
  }
}

TEST_CASE("a dense model refuses the keys for experts") {
  const ModelSpec spec = test::small_spec("llama", true);
  RunConfig config;
  config.algorithm.balance_coef = 0.01;
  CHECK_THAT(test::refusal([&] { check_layout(config, spec); }), ContainsSubstring("Remove algorithm.balance_coef"));
  config.trainer.expert_parallel = 2;
  CHECK_THAT(test::refusal([&] { check_layout(config, spec); }), ContainsSubstring("Remove trainer.expert_parallel"));
}
