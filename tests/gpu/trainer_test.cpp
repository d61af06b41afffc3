#include <catch2/generators/catch_generators.hpp>

#include "support/gpu.hpp"
#include "support/trainers.hpp"

using namespace troupe;

namespace {

/// A team on GPUs, beside one plain rank on the CPU.
struct Fixture : test::TeamFixture {
  Fixture() { config.model.device = "cuda"; }

  void form_with(const char* dtype) {
    test::need_gpus(config.trainer.ranks);
    config.model.dtype = dtype;
    if (config.model.dtype == "bfloat16") {
      if (!gpu::info(gpu::device_at(0)).has_bfloat16()) SKIP("needs bfloat16");
      // Both sides round, at different places, and a ratio may fall on either side of the clip.
      tolerance = 0.15;
    }
    form();
  }

  static ModelSpec spec_of(const char* family, bool tied) {
    return test::small_spec(family, tied, {{"head_dim", 8}, {"n_embd", 32}, {"initializer_range", 0.1}});
  }
};

}  // namespace

TEST_CASE_METHOD(Fixture, "a step on a GPU changes the weights as one on the CPU does") {
  const auto [family, dtype, recomputed] =
      GENERATE(table<const char*, const char*, const char*>({{"llama", "float32", ""},
                                                             {"gpt2", "float32", "layer"},
                                                             {"qwen3", "float32", "norms"},
                                                             {"llama", "bfloat16", ""},
                                                             {"gpt2", "bfloat16", "attention"},
                                                             {"qwen3", "bfloat16", "norms"}}));
  CAPTURE(family, dtype);
  spec = spec_of(family, /*tied=*/*recomputed == 0);
  if (*recomputed != 0) config.trainer.activation_checkpointing = {recomputed};
  form_with(dtype);
  check_steps(2);
}

TEST_CASE_METHOD(Fixture, "adapters and a reference model train on a GPU, with the Hopper kernel or without") {
  spec = spec_of("llama", /*tied=*/false);
  config.algorithm.kl_coef = 0.1;
  const bool adapted = GENERATE(true, false);
  config.lora.rank = adapted ? 4 : 0;
  if (!adapted) config.kernels.use_tma = false;
  form_with("bfloat16");
  check_steps(2);
}

TEST_CASE_METHOD(Fixture, "fused AdamW on a GPU takes the CPU's steps, with its moments there or offloaded") {
  config.trainer.optimizer = "adamw";
  config.trainer.learning_rate = 0.01;
  config.trainer.weight_decay = 0.1;
  config.trainer.max_grad_norm = 0.1;
  // A key's bias has no gradient but rounding errors, which a smaller one would turn into whole steps.
  config.trainer.adam_epsilon = 1e-4;
  if (GENERATE(false, true)) config.trainer.offload = {"parameters", "optimizer"};
  tolerance = 1e-3;
  form_with("float32");
  check_steps(3);
}

TEST_CASE_METHOD(Fixture, "an offloaded trainer frees its GPU, and comes back with its weights") {
  spec = test::small_spec("llama", /*tied=*/true, {{"hidden_size", 256}, {"intermediate_size", 2048}});
  config.trainer.offload = {"parameters", "optimizer"};
  form_with("float32");
  Trainer& trainer = *team->ranks.front();
  const auto reserved = [] {
    gpu::release_cached(gpu::device_at(0));
    return gpu::driver()->memory(gpu::device_at(0)).now_mib;
  };
  const at::Tensor before = test::flat(*team->published());
  const double offloaded = reserved();
  trainer.onload();
  CHECK(reserved() - offloaded >= static_cast<double>(spec.parameter_count()) * 4 / (1 << 20) / 2);
  for (const at::Tensor& parked : trainer.weights().tensors()) parked.fill_(NAN);
  trainer.offload();
  CHECK(reserved() <= offloaded);
  CHECK(test::flat(*team->published()).equal(before));
}

TEST_CASE_METHOD(Fixture, "replicas, shards and tensor-parallel ranks on GPUs take the step of one rank") {
  const auto [ranks, parts, shard, dtype] =
      GENERATE(table<int, int, const char*, const char*>({{2, 1, "none", "float32"},
                                                          {3, 1, "optimizer", "float32"},
                                                          {2, 2, "none", "bfloat16"},
                                                          {4, 2, "full", "float32"}}));
  CAPTURE(ranks, parts, shard);
  spec = spec_of("qwen3", /*tied=*/true);
  config.trainer.ranks = ranks;
  config.trainer.tensor_parallel = parts;
  config.trainer.shard = shard;
  config.trainer.gradient_bucket_mib = 0.01;
  form_with(dtype);
  check_steps(2);
}
