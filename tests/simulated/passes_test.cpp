// What only the simulator can count.

#include <catch2/generators/catch_generators.hpp>

#include "simulator/device.hpp"
#include "support/gpu_sampler.hpp"
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>

using namespace troupe;

namespace {

std::int64_t waits_in(const std::function<void()>& work) {
  const std::int64_t before = simulator::waits();
  work();
  return simulator::waits() - before;
}

}  // namespace

TEST_CASE("the simulator refuses what a GPU would") {
  const at::Device device = test::need_gpus(2);
  const auto ones = at::ones({4}, device);
  CHECK_THROWS(ones.index_select(0, at::zeros({1}, at::kLong)));
  CHECK_THROWS(at::cat({ones, ones.to(gpu::device_at(1))}));
  CHECK_THROWS(gpu::driver()->capture(device, [&] { ones.sum().item(); }, nullptr));
  CHECK(at::empty({4}, device).cpu().isnan().all().item<bool>());
}

TEST_CASE("prefill, decoding and training wait for the GPU as often with six layers as with two") {
  std::vector<std::array<std::int64_t, 4>> waits;
  for (const int layers : {2, 6}) {
    test::GpuSampler gpu("qwen3", "bfloat16", {{"num_hidden_layers", layers}});
    gpu.sampler->scheduler().submit({.samples = 2, .prompt = {1, 2, 3}});
    const auto step = [&] { gpu.sampler->step(gpu.weights->serving()); };
    const std::int64_t flash_calls = simulator::counts().flash_calls, launches = simulator::counts().hopper_launches;
    waits.push_back({waits_in(step), waits_in(step), waits_in(step)});
    CHECK(simulator::counts().flash_calls - flash_calls == layers);

    Trainer trainer(gpu.model.spec, gpu.config, {.last_step = 1}, {}, gpu.device);
    trainer.weights().load(gpu.tensors_of(0));
    trainer.add({1, {{{.prompt = {1, 2, 3}}, {test::sample_of({4, 5, 6}, 1)}}}, /*last=*/true});
    waits.back()[3] = waits_in([&] { trainer.run_micro_batch(); });
    CHECK(simulator::counts().flash_calls - flash_calls == 5 * std::int64_t{layers});
    CHECK(simulator::counts().hopper_launches - launches == 2);
  }
  CHECK(waits[0] == waits[1]);
  // A prefill has no graph, and still waits only for its tokens.
  CHECK(waits[0][0] == 1);
}

TEST_CASE("training attends through cuDNN at its head sizes, unless a window cuts a sequence") {
  const auto options = at::dtype(at::kBFloat16).device(test::need_gpus());
  const std::vector<Segment> forest{{no_parent, 0, 9, 0}, {0, 9, 4, 9}};
  const auto flash_calls = [&](HeadShape shape, std::int64_t window) {
    const std::int64_t before = simulator::counts().flash_calls;
    plan_forest_attention(forest, shape, options, window)(at::ones({13, shape.qkv_width()}, options));
    return simulator::counts().flash_calls - before;
  };
  CHECK(flash_calls({4, 2, 64}, no_window) == 0);
  CHECK(flash_calls({7, 1, 128}, 13) == 0);
  CHECK(flash_calls({7, 1, 128}, 12) == 1);
  CHECK(flash_calls({4, 2, 256}, no_window) == 2);
}

TEST_CASE("delta layers add no waits for the GPU as they grow in number") {
  std::vector<std::array<std::int64_t, 3>> waits;
  for (const int layers : {4, 8}) {
    test::GpuSampler gpu("qwen3_5_text", "bfloat16", {{"num_hidden_layers", layers}, {"layer_types", nullptr}});
    const Task task{.samples = 2, .prompt = std::vector(70, 1)};
    gpu.sampler->scheduler().submit(task);
    const auto step = [&] { gpu.sampler->step(gpu.weights->serving()); };
    Trainer trainer(gpu.model.spec, gpu.config, {.last_step = 1}, {}, gpu.device);
    trainer.weights().load(gpu.tensors_of(0));
    trainer.add({1, {{task, {test::sample_of({4, 5, 6}, 1)}}}, /*last=*/true});
    waits.push_back({waits_in(step), waits_in(step), waits_in([&] { trainer.run_micro_batch(); })});
  }
  CHECK(waits[0] == waits[1]);
}

TEST_CASE("kernels.use_tma decides whether the Hopper kernel runs") {
  for (const std::optional<bool> use_tma : {std::optional<bool>(), {true}, {false}}) {
    test::GpuSampler gpu("llama", "bfloat16");
    gpu.config.kernels.use_tma = use_tma;
    Trainer trainer(gpu.model.spec, gpu.config, {.last_step = 1}, {}, gpu.device);
    trainer.weights().load(gpu.tensors_of(0));
    trainer.add({1, {{{.prompt = {1, 2, 3}}, {test::sample_of({4, 5, 6}, 1)}}}, /*last=*/true});
    const std::int64_t launches = simulator::counts().hopper_launches;
    trainer.run_micro_batch();
    CHECK((simulator::counts().hopper_launches > launches) == use_tma.value_or(true));
  }
}

TEST_CASE("graphs are recorded at the start for each size and copy of the weights, and never again") {
  const std::int64_t before = simulator::counts().captures;
  test::GpuSampler gpu(GENERATE("llama", "qwen3_5_text"), "float32");
  const std::int64_t captures = simulator::counts().captures, replays = simulator::counts().replays;
  // The graphs are for 1, 2, 3, 4, 6 and 8 rows.
  CHECK(captures - before == std::int64_t{2} * 6);
  for (std::int64_t version = 1; version <= 8; ++version) {
    gpu.swap_in(version);
    CHECK(gpu.gap(gpu.sample({{.samples = version, .prompt = {1, 2, 3}}}), version) < gpu.tolerance());
  }
  CHECK(simulator::counts().captures == captures);
  CHECK(simulator::counts().replays - replays == std::int64_t{8} * 5);
}

TEST_CASE("a graph reads a group's prompt once through FlashInfer, and a step waits only for its tokens") {
  test::GpuSampler gpu("qwen2", "bfloat16", {{"head_dim", 64}, {"num_hidden_layers", 2}});
  std::mt19937 random(0);
  gpu.sampler->scheduler().submit({.samples = 5, .prompt = test::random_tokens(random, 150)});
  const auto step = [&] { gpu.sampler->step(gpu.weights->serving()); };
  step();
  const std::int64_t replays = simulator::counts().replays, tokens = simulator::counts().flashinfer_tokens;
  CHECK(waits_in(step) == 1);
  CHECK(simulator::counts().replays - replays == 1);
  CHECK(simulator::counts().flashinfer_tokens - tokens == std::int64_t{2} * (150 + 5));
  CHECK(gpu.gap(gpu.sample({}), 0) < gpu.tolerance());
}

TEST_CASE("a graph draws the tokens that a step without one does, and a call for alternatives goes without") {
  std::vector<Generated> answers;
  for (const std::int64_t alternatives : {0, 2}) {
    test::GpuSampler gpu("llama", "float32");
    Sampler sampler(gpu.model, gpu.config, {.pages = 8}, /*max_episodes=*/1);
    REQUIRE(sampler.record_graphs(gpu.weights->copies()));
    Scheduler& scheduler = sampler.scheduler();
    scheduler.swapped(0);
    scheduler.submit({.id = 1});
    scheduler.host();
    const Sampling sampling{
        .max_tokens = 6, .distribution = {1.5, 20, 0.9}, .ignore_eos = true, .alternatives = alternatives};
    scheduler.submit(Generate{.task = 1, .prompt = {1, 2, 3}, .sampling = sampling, .seed = 7});
    const std::int64_t replays = simulator::counts().replays;
    for (int step = 0; step < 6; ++step) sampler.step(gpu.weights->serving());
    CHECK(simulator::counts().replays - replays == (alternatives > 0 ? 0 : 5));
    answers.push_back(scheduler.collect_calls().at(0));
    CHECK(std::ssize(answers.back().alternatives) == 6 * alternatives);
  }
  CHECK(answers[0].completion.tokens == answers[1].completion.tokens);
}

TEST_CASE("the gradient's norm waits for the GPU once, and a bucket's copies and checksums as often for any pieces") {
  const at::Device device = test::need_gpus();
  CHECK(waits_in([&] { CHECK(sum_of_squares(Tensors(9, at::ones({4}, device))) == 36); }) == 1);

  const Tensors weights = at::ones({6, 16}, device).unbind();
  const std::shared_ptr<std::byte> bucket = gpu::allocate(device, 192);
  const auto fill = [&](std::size_t count) {
    std::vector<std::span<const std::byte>> pieces;
    gpu::copy_together([&] {
      for (std::size_t i = 0; i < count; ++i)
        gpu::copy(gpu::borrow(pieces.emplace_back(bucket.get() + 32 * i, 32), at::kBFloat16), weights[i]);
    });
    CHECK(gpu::checksums(pieces).back() == gpu::checksums(pieces).front());
  };
  // The lanes' events are made with their first use.
  for (int lane = 0; lane < 4; ++lane) fill(1);
  CHECK(waits_in([&] { fill(6); }) == waits_in([&] { fill(1); }));
}

TEST_CASE_METHOD(test::TeamFixture, "sharded trainers start three collectives for a layer, whatever its parameters") {
  test::need_gpus(2);
  config.model.device = "cuda";
  config.model.dtype = "float32";
  config.trainer.ranks = 2;
  config.trainer.shard = "full";
  std::vector<std::int64_t> started;
  for (const int layers : {2, 3}) {
    team.reset();
    spec = test::small_spec("qwen3", /*tied=*/false, {{"num_hidden_layers", layers}});
    form();
    const std::int64_t before = simulator::counts().collectives;
    team->step({{{{.prompt = {1, 2, 3}}, {test::sample_of({4, 5, 6}, 1)}}}});
    started.push_back(simulator::counts().collectives - before);
  }
  CHECK(started[1] - started[0] == std::int64_t{2} * 3);
}

TEST_CASE("a model with experts decodes in graphs, also with latent attention") {
  const Json shape{{"num_local_experts", 4},
                   {"num_experts_per_tok", 2},
                   {"moe_intermediate_size", 16},
                   {"num_key_value_heads", 4},
                   {"n_group", 1},
                   {"topk_group", 1},
                   {"first_k_dense_replace", 1},
                   {"q_lora_rank", 8},
                   {"kv_lora_rank", 512},
                   {"qk_nope_head_dim", 8},
                   {"v_head_dim", 8}};
  test::GpuSampler gpu(GENERATE("qwen3_moe", "deepseek_v3"), "bfloat16", shape);
  const std::int64_t replays = simulator::counts().replays;
  const std::vector<Group> groups = gpu.sample({{.samples = 3, .prompt = {1, 2, 3}}});
  CHECK(simulator::counts().replays - replays == 5);

  Weights exact(gpu.model.spec);
  exact.load(gpu.tensors_of(0));
  const MicroBatch batch = pack(groups, 1000).front();
  const auto logprobs = score_tokens(exact, batch.forest, batch.targets, {}, {.replays_routes = true}).logprob;
  CHECK(logprobs.sub(at::tensor(batch.sampled_logprobs)).abs().max().item<double>() < gpu.tolerance());
}

TEST_CASE("a sampler whose graphs find no memory keeps none of them, and decodes without") {
  test::GpuSampler gpu("llama", "float32");
  simulator::counts().captures_until_full = simulator::counts().captures + 3;
  CHECK_FALSE(gpu.sampler->record_graphs(gpu.weights->copies()));
  simulator::counts().captures_until_full = 0;
  const std::int64_t captures = simulator::counts().captures, replays = simulator::counts().replays;
  CHECK(gpu.gap(gpu.sample({{.samples = 8, .prompt = {1, 2, 3}}}), 0) < gpu.tolerance());
  CHECK(simulator::counts().captures == captures);
  CHECK(simulator::counts().replays == replays);
}

TEST_CASE("a kernel that is wrong, ends its process or hangs fails its check, and no other does") {
  const at::Device device = test::need_gpus();
  const test::TempDir cache;
  ::setenv("TROUPE_CACHE", cache.path().c_str(), 1);
  ::setenv("TROUPE_SIMULATOR", "wrong crash hang", 1);
  const gpu::Verdicts verdicts = gpu::check_kernels(device, {.seconds = 20});
  ::unsetenv("TROUPE_SIMULATOR");
  const std::map<std::string_view, std::string> expected{{"rope", "the result is off by"},
                                                         {"swiglu", "was killed by SIGABRT"},
                                                         {"sampling", "did not finish within 20 s"}};
  const gpu::Verdicts cached = gpu::check_kernels(device), afresh = gpu::check_kernels(device, {.afresh = true});
  ::unsetenv("TROUPE_CACHE");
  for (std::size_t op = 0; op < gpu::op_count; ++op) {
    CAPTURE(gpu::op_names[op], verdicts[op].why);
    const bool fails = expected.contains(gpu::op_names[op]);
    CHECK(verdicts[op].kind == (fails ? gpu::Verdict::Kind::failed : gpu::Verdict::Kind::passed));
    if (fails) CHECK(verdicts[op].why.find(expected.at(gpu::op_names[op])) != std::string::npos);
    CHECK(cached[op].why == verdicts[op].why);
    CHECK(afresh[op].kind == gpu::Verdict::Kind::passed);
  }
}
