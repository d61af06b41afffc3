#include <catch2/generators/catch_generators_all.hpp>

#include "support/trainers.hpp"
#include <troupe/kernels/cpu/allocator.hpp>

using namespace troupe;
using test::small_spec;
using Fixture = test::TeamFixture;
using Strings = std::vector<std::string>;

namespace {

/// What the forward pass of 1,024 tokens under shared prompts holds when it reaches the loss.
std::size_t bytes_saved(const ModelSpec& spec, const Strings& checkpointing) {
  use_caching_allocator();
  std::mt19937 random(0);
  const auto group = [&] {
    return Group{{.prompt = test::random_tokens(random, 112)},
                 std::vector(4, test::sample_of(test::random_tokens(random, 101), 1))};
  };
  const MicroBatch batch = pack({group(), group()}, 1024).front();
  const Weights weights = test::seeded_weights(spec, Layout::plain);
  RunConfig::Trainer settings = RunConfig().trainer;
  settings.activation_checkpointing = checkpointing;
  const auto gradients = bucketed_gradients(spec, settings, nullptr);
  const std::size_t before = allocated_bytes();
  std::size_t at_the_loss = 0;
  const RowLoss loss = [&](std::int64_t, const TokenScores& rows) {
    at_the_loss = allocated_bytes();
    return rows.logprob.sum();
  };
  score_tokens(weights, batch.forest, batch.targets, {.loss = loss},
               {.gradients = &gradients->whole(), .recompute = recompute_of(settings)});
  CHECK(allocated_bytes() == before);
  return at_the_loss - before;
}

}  // namespace

TEST_CASE_METHOD(Fixture, "every layout on up to 4 ranks gives one rank's change in the weights") {
  const auto [family, tied, checkpointing] =
      GENERATE(table<const char*, bool, Strings>({{"llama", true, {"layer"}},
                                                  {"qwen3", false, {"norms"}},
                                                  {"gpt2", true, {"attention", "mlp", "norms"}},
                                                  {"qwen3_5_text", true, {"attention", "norms"}},
                                                  {"gemma3_text", true, {"layer"}}}));
  spec = small_spec(family, tied);
  std::tie(config.trainer.ranks, config.trainer.tensor_parallel) =
      GENERATE(std::pair(1, 1), std::pair(2, 1), std::pair(3, 1), std::pair(4, 1), std::pair(2, 2), std::pair(4, 2));
  config.trainer.shard = GENERATE("none", "optimizer", "full");
  if (GENERATE(false, true)) {
    config.trainer.activation_checkpointing = checkpointing;
    config.trainer.offload = {"parameters", "optimizer"};
  }
  config.trainer.max_grad_norm = 0.5;
  config.trainer.weight_decay = 0.01;
  CAPTURE(family, config.trainer.ranks, config.trainer.tensor_parallel, config.trainer.shard,
          config.trainer.activation_checkpointing, config.trainer.offload);
  form();
  check_steps(2);
}

TEST_CASE_METHOD(Fixture, "AdamW, adapters and a reference give one rank's change in any mix of settings") {
  random.seed(GENERATE(range(0, 50)));
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const auto some_of = [&](Strings choices) {
    std::erase_if(choices, [&](const std::string&) { return random() % 2 == 0; });
    return choices;
  };
  const std::string family = pick(Strings{"llama", "qwen2", "qwen3", "gpt2", "qwen3_5_text", "gemma3_text"});
  spec = small_spec(family.c_str(), random() % 2 == 0);
  RunConfig::Trainer& trainer = config.trainer;
  trainer.tensor_parallel = pick(std::vector{1, 2});
  trainer.ranks = trainer.tensor_parallel * pick(std::vector{1, 2, 2});
  trainer.shard = pick(Strings{"none", "optimizer", "full"});
  trainer.activation_checkpointing = some_of({"attention", "mlp", "norms"});
  trainer.offload = some_of({"parameters", "optimizer"});
  trainer.optimizer = "adamw";
  trainer.learning_rate = 0.01;
  // Otherwise a gradient that is only rounding, as a key's bias has, would move its weight by the whole rate.
  trainer.adam_epsilon = 1e-3;
  config.lora.rank = pick(std::vector{0, 3});
  if (config.lora.rank > 0)
    config.lora.targets =
        some_of(family == "gpt2" ? Strings{"c_attn", "c_proj"} : Strings{"k_proj", "up_proj", "o_proj"});
  config.algorithm.kl_coef = pick(std::vector{0.0, 0.3});
  CAPTURE(family, to_text(to_run_file(config)));
  form();
  check_steps(3);
}

TEST_CASE_METHOD(Fixture, "a vocabulary and an MLP that are smaller than the number of parts work") {
  spec = small_spec(
      GENERATE("llama", "gpt2"), GENERATE(true, false),
      {{"vocab_size", 3}, {"intermediate_size", 2}, {"n_inner", 2}, {"num_key_value_heads", 4}, {"pad_token_id", 0}});
  config.trainer.ranks = 4;
  config.trainer.tensor_parallel = GENERATE(1, 4);
  config.trainer.shard = "full";
  config.lora.rank = GENERATE(0, 1);
  form();
  check_steps(2);
}

TEST_CASE_METHOD(Fixture,
                 "bfloat16 comes near float32's change in every layout, and keeps updates far below its precision") {
  spec = small_spec(GENERATE("qwen3", "gpt2", "qwen3_5_text"), /*tied=*/true);
  std::tie(config.trainer.ranks, config.trainer.tensor_parallel) = GENERATE(std::pair(1, 1), std::pair(4, 2));
  config.trainer.shard = GENERATE("none", "optimizer", "full");
  config.lora.rank = GENERATE(0, 3);
  config.model.dtype = "bfloat16";
  config.trainer.learning_rate = 0.003;
  form();
  plain.model.dtype = "float32";
  tolerance = 0.15;
  check_steps(3);
  const auto weights = test::flat(*team->published());
  CHECK(weights.ne(weights.to(at::kBFloat16)).to(at::kFloat).mean().item<double>() > 0.9);
}

TEST_CASE("the ranks' pieces cover each element once, whatever the sizes") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const std::int64_t parts = 1 + static_cast<std::int64_t>(random() % 3),
                       replicas = 1 + static_cast<std::int64_t>(random() % 7);
    const auto size = 1 + random() % 40;
    const ModelSpec spec = small_spec(seed % 2 ? "qwen3" : "gpt2", false,
                                      {{"vocab_size", 1 + random() % 20},
                                       {"intermediate_size", size},
                                       {"n_inner", size},
                                       {"n_head", 6},
                                       {"num_attention_heads", 6},
                                       {"num_key_value_heads", 6}});
    const TensorSources files = random_weights(spec, seed);
    const Weights expected = test::seeded_weights(spec, Layout::plain, seed);
    Weights packed(spec, {Layout::decoding}), whole(spec);
    std::size_t bytes = 0;
    for (std::int64_t rank = 0; rank < parts * replicas; ++rank) {
      const Share share{{rank % parts, parts}, {rank / parts, replicas}};
      Weights own(spec, {.share = share});
      own.load(seed % 3 == 0 ? files : pieces_of(spec, files, share));
      packed.load(own.sources());
      for (const TensorSource& tensor : own.sources()) bytes += tensor.bytes;
    }
    whole.load(packed.sources());
    REQUIRE(bytes == spec.parameter_count() * sizeof(float));
    REQUIRE(test::flat(whole).equal(test::flat(expected)));
  }
}

TEST_CASE("each kind of checkpointing lowers the bytes saved for backward, and norms lowers them further") {
  // The allocator counts only large tensors.
  const Json wide{{"hidden_size", 128}, {"intermediate_size", 384}, {"head_dim", 32}, {"num_hidden_layers", 4}};
  const ModelSpec spec = small_spec(GENERATE("llama", "qwen3"), /*tied=*/true, wide);
  const auto saved = [&](const Strings& checkpointing) {
    return static_cast<double>(bytes_saved(spec, checkpointing));
  };
  const double plain = saved({}), blocks = saved({"attention", "mlp"}), all = saved({"attention", "mlp", "norms"});
  for (const char* kind : {"attention", "mlp", "norms"}) CHECK(saved({kind}) < 0.92 * plain);
  CHECK(all < 0.7 * blocks);
  CHECK(saved({"layer"}) < 0.7 * all);
  // Each layer drops the outputs of two norms, of its activation, and of any norms of queries and keys.
  const double row = sizeof(float) * 1024 * 4, heads = spec.family == "qwen3" ? 192 : 0;
  CHECK(std::abs((plain - saved({"norms"})) / (row * (2 * 128 + 384 + heads)) - 1) < 0.15);
}

TEST_CASE_METHOD(Fixture, "sharded state is within 15% of a rank's share, and an offloaded trainer holds none") {
  use_caching_allocator();
  // The allocator counts only large tensors.
  spec = small_spec("llama", /*tied=*/true,
                    {{"hidden_size", 384}, {"intermediate_size", 701}, {"head_dim", 96}, {"vocab_size", 1001}});
  config.trainer.ranks = 4;
  config.trainer.optimizer = "adamw";
  config.trainer.learning_rate = 1e-4;
  const auto [shard, offload, copies] =
      GENERATE(table<const char*, Strings, double>({{"none", {}, 4},
                                                    {"optimizer", {}, 1.75},
                                                    {"full", {}, 1},
                                                    {"full", {"optimizer"}, 0.5},
                                                    {"none", {"parameters", "optimizer"}, 0}}));
  config.trainer.shard = shard;
  config.trainer.offload = offload;
  const std::size_t before = allocated_bytes();
  form();
  team->step({{record({5, 6, 7, 8})}});
  const double each =
      static_cast<double>(allocated_bytes() - before) / 4 / static_cast<double>(spec.parameter_count() * sizeof(float));
  CHECK(std::abs(each - copies) <= 0.15 * copies);
}
