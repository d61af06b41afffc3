#include <catch2/generators/catch_generators.hpp>

#include "support/gpu_sampler.hpp"

using namespace troupe;

namespace {

std::vector<Task> requests(std::mt19937& random, std::int64_t count) {
  std::vector<Task> all(count);
  for (std::int64_t row = 0; row < count; ++row) {
    all[row] = {.row = row, .samples = 2 + row, .prompt = test::random_tokens(random, 1 + random() % 40)};
  }
  return all;
}

}  // namespace

TEST_CASE("a GPU decodes with the log-probs of the CPU's trainer, under each new version") {
  const auto [family, dtype] = GENERATE(table<const char*, const char*>({{"llama", "float32"},
                                                                         {"gpt2", "float32"},
                                                                         {"qwen3", "bfloat16"},
                                                                         {"gpt2", "bfloat16"},
                                                                         {"qwen3_5_text", "float32"},
                                                                         {"qwen3_5_text", "bfloat16"},
                                                                         {"gemma3_text", "float32"}}));
  CAPTURE(family, dtype);
  test::GpuSampler gpu(family, dtype);
  std::mt19937 random(1);
  for (std::int64_t version = 0; version < 4; ++version) {
    if (version > 0) gpu.swap_in(version);
    // Five rows are padded to six.
    const std::vector<Group> groups = gpu.sample(requests(random, version == 1 ? 1 : 2));
    CHECK(gpu.gap(groups, version) < gpu.tolerance());
    CHECK(gpu.gap(groups, version + 1) > 5 * gpu.tolerance());
  }
}

TEST_CASE("each layer keeps its own window in a GPU's prefill and in its graphs") {
  const Json windows{{"sliding_window", 4},
                     {"layer_types", {"sliding_attention", "full_attention", "sliding_attention"}}};
  test::GpuSampler gpu("mistral", GENERATE("float32", "bfloat16"), windows);
  std::mt19937 random(4);
  const std::vector<Group> groups = gpu.sample(requests(random, 2));
  CHECK(gpu.gap(groups, 0) < gpu.tolerance());
  for (Layer& layer : gpu.model.spec.layers) std::get<Attention>(layer.blocks[0].module).window = no_window;
  CHECK(gpu.gap(groups, 0) > 2 * gpu.tolerance());
}

TEST_CASE("recording graphs changes nothing in the KV cache") {
  test::GpuSampler gpu(GENERATE("llama", "qwen3_5_text"), "float32");
  std::mt19937 random(5);
  gpu.sampler->scheduler().submit({.samples = 3, .prompt = test::random_tokens(random, 20)});
  for (int step = 0; step < 2; ++step) gpu.sampler->step(gpu.weights->serving());
  gpu.record_graphs();
  CHECK(gpu.gap(gpu.sample({}), 0) < gpu.tolerance());
}

TEST_CASE("a prompt that comes while others decode shares their step") {
  test::GpuSampler gpu(GENERATE("llama", "qwen3_5_text"), GENERATE("float32", "bfloat16"));
  std::mt19937 random(2);
  gpu.sampler->scheduler().submit({.samples = 3, .prompt = test::random_tokens(random, 20)});
  for (int step = 0; step < 2; ++step) gpu.sampler->step(gpu.weights->serving());
  const std::vector<Group> groups = gpu.sample(requests(random, 2));
  REQUIRE(groups.size() == 3);
  CHECK(gpu.gap(groups, 0) < gpu.tolerance());
}

TEST_CASE("an offloaded sampler frees its GPU, and comes back with the version that arrived meanwhile") {
  test::GpuSampler gpu("llama", "float32", {{"hidden_size", 256}, {"intermediate_size", 2048}}, /*offloads=*/true);
  std::mt19937 random(3);
  const auto in_tensors = [&] {
    gpu::release_cached(gpu.device);
    return gpu::driver()->memory(gpu.device).peak_tensors_mib;
  };
  const double model_mib = static_cast<double>(gpu.model.spec.parameter_count()) * 4 / (1 << 20);
  for (std::int64_t version = 0; version < 3; ++version) {
    if (version > 0) gpu.swap_in(version);
    gpu.weights->onload();
    gpu.record_graphs();
    CHECK(gpu.gap(gpu.sample(requests(random, 1)), version) < 10 * gpu.tolerance());
    const double resident = in_tensors();
    gpu.weights->offload();
    gpu.sampler->release_cache();
    CHECK(resident - in_tensors() > model_mib);
  }
}
