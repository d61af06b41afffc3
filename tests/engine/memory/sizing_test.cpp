#include <algorithm>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include "support/trainers.hpp"
#include <troupe/engine/memory/sizing.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>

using namespace troupe;

namespace {

constexpr double card_mib = 80 * 1024;

RunConfig gpu_run(bool colocate = false) {
  RunConfig config = test::tiny_run();
  config.model.device = "cuda";
  config.model.dtype = "bfloat16";
  config.cluster.colocate = colocate;
  config.rollout.max_new_tokens = 3968;
  config.trainer.prompts_per_step = 512;
  return completed(config);
}

/// Qwen2.5-1.5B's shape, whose cache takes 28 KiB a token: 112 MiB for a sequence of 4,096.
Workload workload() {
  const Json shape{{"hidden_size", 1536},  {"intermediate_size", 8960},       {"num_hidden_layers", 28},
                   {"vocab_size", 151936}, {"num_attention_heads", 12},       {"num_key_value_heads", 2},
                   {"head_dim", 128},      {"max_position_embeddings", 32768}};
  return {test::small_spec("qwen2", /*tied=*/true, shape), {.longest = 128, .mean = 100}, 0, 10};
}

double cache_mib(const RunConfig& config, const GpuShare& gpu) {
  return sized_for(config, workload(), gpu).rollout.kv_cache_mib;
}

}  // namespace

TEST_CASE("a sampler with a GPU to itself gets all that its weights leave") {
  const RunConfig sized = sized_for(gpu_run(), workload(), {card_mib, card_mib, 0, 1});
  // Two copies of 1.54 billion parameters in bfloat16, and under 1 GiB of logits.
  const double spare = 0.9 * card_mib - 2 * 2 * 1.544e9 / (1 << 20);
  CHECK(sized.rollout.kv_cache_mib < spare);
  CHECK(sized.rollout.kv_cache_mib > spare - 1024);
  CHECK(sized.rollout.max_sequences == static_cast<std::int64_t>(sized.rollout.kv_cache_mib / 112));
  CHECK(few_in_flight_warning(sized).empty());
}

TEST_CASE("the cache gives way to a trainer, to other samplers and to other programs") {
  const double alone = cache_mib(gpu_run(), {card_mib, card_mib, 0, 1});
  // A trainer has 18 bytes for each parameter: its copies in 16 and 32 bits, the gradient, and AdamW's moments.
  CHECK(cache_mib(gpu_run(), {card_mib, card_mib, 1, 1}) < alone - 18 * 1.544e9 / (1 << 20));
  CHECK(cache_mib(gpu_run(), {card_mib, card_mib, 0, 2}) < alone / 2);
  CHECK(cache_mib(gpu_run(), {card_mib - 5000, card_mib, 0, 1}) == alone - 5000);
  CHECK(cache_mib(gpu_run(/*colocate=*/true), {card_mib, card_mib, 1, 1}) > alone);
  CHECK(cache_mib(gpu_run(), {1000, card_mib, 1, 1}) == 112);
}

TEST_CASE("a sampler is never starved in silence, nor for the sake of the trainer's margin") {
  const RunConfig config = gpu_run();
  for (int gib = 20; gib <= 80; ++gib) {
    const double mib = 1024.0 * gib;
    const RunConfig sized = sized_for(config, workload(), {mib, mib, 1, 1});
    CAPTURE(gib);
    CHECK(few_in_flight_warning(sized).empty() == (sized.rollout.max_sequences >= 64));
    if (sized.rollout.max_sequences >= 64) continue;
    CHECK(MemoryEstimate(sized, workload(), 1).fullest_device > usable_share * mib - 1024);
  }
}

TEST_CASE("a size that the user has set stays") {
  RunConfig config = gpu_run();
  config.rollout.kv_cache_mib = 1120;
  CHECK(sized_for(config, workload(), {card_mib, card_mib, 0, 1}).rollout.max_sequences == 10);
  config.rollout.max_sequences = 5000;
  const RunConfig sized = sized_for(config, workload(), {card_mib, card_mib, 0, 1});
  CHECK(sized.rollout.kv_cache_mib == 1120);
  CHECK(sized.rollout.max_sequences == 5000);
}

TEST_CASE("what is sized fits the GPU, unless not even one sequence does") {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    RunConfig config = gpu_run(random() % 2 == 0);
    config.rollout.workers = std::uniform_int_distribution(1, 3)(random);
    config.rollout.max_new_tokens = std::uniform_int_distribution(1, 8000)(random);
    config.trainer.micro_batch_tokens = std::uniform_int_distribution(1, 16000)(random);
    const auto mib = static_cast<double>(20000 + random() % 120000);
    const RunConfig sized = sized_for(config, workload(), {mib, mib, 1, config.rollout.workers});
    const double sequence = kv_sequence_mib(workload().spec, config, 128);
    CAPTURE(round);
    CHECK(static_cast<double>(sized.rollout.max_sequences) * sequence <= sized.rollout.kv_cache_mib);
    if (sized.rollout.max_sequences > 1 && !config.cluster.colocate)
      CHECK(MemoryEstimate(sized, workload(), 1).fullest_device <= usable_share * mib);
  }
}

TEST_CASE("the census gives the same shares in whatever order the roles start and allocate") {
  std::vector<GpuReport> roles{{"trainer", 0, "a"}, {"trainer", 1, "b"}, {"rollout", 0, "c"}, {"rollout", 1, "a"}};
  RunConfig config;
  config.trainer.ranks = config.rollout.workers = 2;
  std::mt19937 random(2);
  for (int round = 0; round < 20; ++round) {
    std::ranges::shuffle(roles, random);
    GpuCensus census(config);
    std::map<std::string, double> free_mib{{"a", 700}, {"b", 800}, {"c", 900}};
    for (GpuReport report : roles) {
      CHECK_FALSE(census.share_of({"rollout", 0, "c"}));
      report.free_mib = std::exchange(free_mib[report.gpu], 100);
      census.add(report);
    }
    const auto share_of = [&](const GpuReport& report) {
      census.add(report);
      const GpuShare share = census.share_of(report).value_or(GpuShare());
      return std::tuple(share.free_mib, share.trainers, share.samplers);
    };
    CHECK(share_of({"rollout", 0, "c", 100}) == std::tuple(900, 0, 1));
    CHECK(share_of({"rollout", 1, "a", 100}) == std::tuple(700, 1, 1));
    CHECK(share_of({"rollout", 2, "a", 50}) == std::tuple(50, 1, 1));
  }
}

TEST_CASE("a CPU's micro-batch holds one group, and less where only that fits the memory") {
  RunConfig config = completed(test::tiny_run());
  config.trainer.micro_batch_tokens = 0;
  config.cluster.is_one_process = true;
  config.algorithm.group_size = 8;
  constexpr double ample_mib = 1e6;
  for (const auto& [new_tokens, expected] : {std::pair(8, 1024), {200, 128 + 8 * 200}, {2000, 4096}}) {
    config.rollout.max_new_tokens = new_tokens;
    CHECK(micro_batch_size(config, workload(), ample_mib) == expected);
  }
  config.rollout.max_new_tokens = 500;
  RunConfig halved = config;
  halved.trainer.micro_batch_tokens = 2048;
  const double tight_mib = MemoryEstimate(halved, workload()).one_process / usable_share + 1;
  CHECK(micro_batch_size(config, workload(), tight_mib) == 2048);
  CHECK(micro_batch_size(config, workload(), /*host_mib=*/1) == 256);
  config.cluster.is_one_process = false;
  CHECK(micro_batch_size(config, workload(), tight_mib) < 2048);
  config.run.deterministic = true;
  CHECK(micro_batch_size(config, workload(), tight_mib) == 4096);
  config.trainer.micro_batch_tokens = 77;
  CHECK(micro_batch_size(config, workload(), ample_mib) == 77);
}

TEST_CASE("a recording takes a step's rows, within its budget and half of the memory that is left") {
  RunConfig config = test::tiny_run();
  config.sync.max_staleness = 0;
  config.trainer.prompts_per_step = 2;
  config.algorithm.group_size = 4;
  config.rollout.max_new_tokens = 100;
  config = completed(config);
  const auto size_with = [&](double host_mib) { return recording_size(config, workload(), host_mib); };
  CHECK(size_with(1e6).rows == 0);
  config.cluster.is_one_process = true;
  CHECK((size_with(1e6).rows == 1056 && size_with(1e6).outputs == 800));
  // Each layer's four products have 23,040 values, of which the last layer has all but 2,048 only for the outputs.
  const double values = 1056 * (27 * 23040.0 + 2048) + 800 * (20992.0 + 151936);
  CHECK(size_with(1e6).mib(workload().spec) == values * 4 / (1 << 20));
  const double full_mib = MemoryEstimate(config, workload()).one_process / usable_share;
  CHECK(size_with(full_mib).rows == 0);
  CHECK(std::abs(size_with(full_mib + 1000).mib(workload().spec) - 450) < 4);
  config.rollout.record_mib = 100;
  CHECK(std::abs(size_with(1e6).mib(workload().spec) - 100) < 4);
}
