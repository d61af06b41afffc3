// Times the trainer's pass or the sampler's decode step alone, on the standard step's groups, beside the processor's
// limits. performance.py runs it.
// Usage: bench_compute MODEL_FOLDER train
//        bench_compute MODEL_FOLDER decode BATCH float32|bfloat16|float16 none|int8 [PROMPT_TOKENS]

#include <algorithm>
#include <cmath>

#include <ATen/ops/ones.h>

#include "work.hpp"
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/cpu/softmax.hpp>

using namespace troupe;
using namespace troupe::bench;

namespace {

constexpr std::int64_t group_size = 8, prompt_tokens = 96, completion_tokens = 64;

/// Returns the rate of all threads in nothing but independent fused multiply-adds on the widest registers.
double peak_gflops() {
  constexpr std::int64_t rounds = 10'000'000, chains = 12;
  ensure(__builtin_cpu_supports("fma") != 0, "the processor has fused multiply-adds");
  const bool wide = __builtin_cpu_supports("avx512f") != 0;
  const auto run = [wide](std::size_t) {
#define TROUPE_CHAINS(bank)                                                                                        \
  asm volatile("vzeroall\n1:\n.irp chain,0,1,2,3,4,5,6,7,8,9,10,11\nvfmadd231ps %%" bank "14,%%" bank "15,%%" bank \
               "\\chain\n.endr\ndec %0\njnz 1b\nvzeroupper"                                                        \
               : "+r"(left)                                                                                        \
               :                                                                                                   \
               : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10",    \
                 "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")
    std::int64_t left = rounds;
    if (wide) TROUPE_CHAINS("zmm");
    if (!wide) TROUPE_CHAINS("ymm");
#undef TROUPE_CHAINS
  };
  const int threads = kernel_threads();
  const auto flop = static_cast<double>(threads * rounds * chains * 2 * (wide ? 16 : 8));
  return flop / seconds_of([&] { for_each_index(threads, run, 1); }) / 1e9;
}

double read_gb_per_second() {
  constexpr std::int64_t pieces = 256, piece = 1 << 20;
  const auto values = at::ones({pieces * piece});
  const auto read = [&](std::size_t i) { cpu::maximum(values.const_data_ptr<float>() + i * piece, piece); };
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    best =
        std::max(best, static_cast<double>(values.nbytes()) / seconds_of([&] { for_each_index(pieces, read); }) / 1e9);
  }
  return best;
}

void train(const Model& model) {
  Weights weights(model.spec);
  weights.load(model.weights);
  const auto gradients = bucketed_gradients(model.spec, RunConfig().trainer, nullptr);
  const Group group = random_group(model.spec, group_size, prompt_tokens, completion_tokens);
  const MicroBatch batch = pack({group}, prompt_tokens + group_size * completion_tokens).front();
  const VocabularyHead head{.loss = [](std::int64_t, const TokenScores& rows) { return rows.logprob.mean(); }};
  const PassOptions options{.gradients = &gradients->whole(), .recompute = recompute_of({}, /*is_cpu=*/true)};
  const auto pass = [&] { score_tokens(weights, batch.forest, batch.targets, head, options); };
  pass();
  // The two are measured in turns, since the clock rate drifts.
  std::vector<double> rates, peaks;
  for (int round = 0; round < 5; ++round) {
    rates.push_back(gflop_of(model.spec, batch) / seconds_of(pass));
    peaks.push_back(std::max({peak_gflops(), peak_gflops(), peak_gflops()}));
  }
  fmt::print(
      "{}\n",
      Json{{"gflops", median(rates)}, {"peak_gflops", median(peaks)}, {"read_gb_per_second", read_gb_per_second()}}
          .dump());
}

/// Returns the rate of the steps in which each sequence gets a token and no prompt is read.
double tokens_per_second(const Model& model, const RunConfig& config, const Parameters& weights, std::int64_t batch,
                         std::int64_t context) {
  Sampler sampler(model, config, cache_size(model.spec, config, context));
  sampler.scheduler().swapped(0);
  for (std::int64_t row = 0; row * group_size < batch; ++row) {
    sampler.scheduler().submit({.row = row,
                                .samples = std::min(group_size, batch - row * group_size),
                                .temperature = 1,
                                .prompt = random_tokens(model.spec, row, context)});
  }
  const auto is_full_step = [&] {
    const std::int64_t before = sampler.tokens_drawn();
    ensure(sampler.step(weights).has_value(), "the whole batch decodes at once");
    return sampler.tokens_drawn() - before == batch;
  };
  while (!is_full_step()) continue;
  double tokens = 0, now = steady_seconds();
  const double started = now;
  for (; sampler.scheduler().has_work() && is_full_step(); now = steady_seconds()) tokens += static_cast<double>(batch);
  return tokens / (now - started);
}

void decode(const Model& model, std::int64_t batch, const std::string& dtype, const std::string& quantization,
            std::int64_t context) {
  RunConfig config;
  config.rollout.max_new_tokens = completion_tokens;
  config.rollout.max_sequences = batch;
  config.rollout.kv_cache_mib = 2048;
  config.rollout.ignore_eos = true;
  config.rollout.dtype = dtype;
  config.rollout.quantization = quantization;
  Weights exact(model.spec, decoding_options(config, at::kCPU)),
      weights(model.spec, resident_options(config, at::kCPU));
  exact.load(model.weights);
  weights.copy_from(exact);
  std::vector<double> rates(3);
  for (double& rate : rates) rate = tokens_per_second(model, config, weights, batch, context);
  fmt::print("{}\n", Json{{"tokens_per_second", median(rates)}}.dump());
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  use_caching_allocator();
  use_threads(available_cores());
  if (words.size() == 2 && words[1] == "train") {
    train(open_model(words[0]));
  } else {
    ensure(words.size() >= 5 && words[1] == "decode", "the arguments are those at the top of compute.cpp");
    decode(open_model(words[0]), std::stoi(words[2]), words[3], words[4],
           words.size() > 5 ? std::stoi(words[5]) : prompt_tokens);
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
