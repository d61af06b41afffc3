#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "../work.hpp"
#include "bench.hpp"
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>

namespace troupe::bench {
namespace {

struct Load {
  std::int64_t batch, context;
  /// So many sequences share a prompt.
  std::int64_t group = 1;
};

/// The bytes that a large copy reads and writes in a second.
double measure_bandwidth(const Setting& setting) {
  const auto from = at::zeros({setting.small ? 1 << 16 : 1 << 28}, setting.device);
  const auto to = at::empty(from.sizes(), from.options());
  return 2 * static_cast<double>(from.nbytes()) / seconds_on(setting.device, [&] { to.copy_(from); });
}

struct Step {
  double seconds, cached_tokens;
};

/// Times a whole step of the sampler, with its scheduling and its draws.
Step time_step(const Setting& setting, const Model& model, const Parameters& weights, Load load) {
  const std::int64_t steps = setting.small ? 3 : 48;
  RunConfig config = setting.config;
  config.rollout.ignore_eos = true;
  config.rollout.max_sequences = load.batch;
  // The first sequences decode while the later prompts are read.
  const std::int64_t reading_steps = load.batch * load.context / (setting.device.is_cpu() ? 64 : 2048);
  config.rollout.max_new_tokens = reading_steps + steps + 2;
  config.rollout.kv_cache_mib = static_cast<double>(load.batch + 1) * kv_sequence_mib(model.spec, config, load.context);
  Sampler sampler(model, config, cache_size(model.spec, config, load.context));
  ensure(sampler.record_graphs(std::array{&weights}), "the graphs fit");
  sampler.scheduler().swapped(0);
  for (std::int64_t row = 0; row < load.batch / load.group; ++row) {
    sampler.scheduler().submit(
        {.row = row, .samples = load.group, .prompt = random_tokens(model.spec, row, load.context)});
  }
  const auto is_full_step = [&] {
    const std::int64_t before = sampler.tokens_drawn();
    ensure(sampler.step(weights).has_value(), "the whole batch decodes at once");
    return sampler.tokens_drawn() - before == load.batch;
  };
  while (!is_full_step()) continue;
  const std::int64_t midway =
      load.batch / load.group * load.context + load.batch * (steps / 2) + sampler.tokens_drawn();
  std::vector<double> times(steps);
  for (double& time : times) time = seconds_of([&] { ensure(is_full_step(), "no sequence ends early"); });
  return {median(times), static_cast<double>(midway)};
}

}  // namespace

void time_decoding(const Setting& setting, const Model& model) {
  const double bandwidth = measure_bandwidth(setting);
  report(fmt::format("a large copy moves {:.0f} GB/s", bandwidth / 1e9));
  Weights weights(model.spec, decoding_options(setting.config, setting.device));
  weights.load(quick_weights(model.spec));
  const auto weight_bytes =
      static_cast<double>(model.spec.parameter_count() * c10::elementSize(sampler_type(setting.config)));
  const double token_bytes = cache_mib(model.spec, setting.config, {.pages = 1}) * (1 << 20) / page_tokens;

  std::vector<Load> loads{{1, 1024}, {16, 1024}, {64, 1024}, {256, 1024}, {64, 4096}, {64, 4096, 8}, {256, 4096}};
  if (setting.small) loads = {{1, 16}, {3, 40}, {4, 40, 2}};
  for (const Load load : loads) {
    const auto [seconds, cached_tokens] = time_step(setting, model, weights, load);
    report(fmt::format("{} x {} in groups of {}: {:.2f} ms a step, {:.0f} tokens/s, {:.0f}% of that bandwidth",
                       load.batch, load.context, load.group, 1e3 * seconds, static_cast<double>(load.batch) / seconds,
                       100 * (weight_bytes + cached_tokens * token_bytes) / seconds / bandwidth));
  }
}

}  // namespace troupe::bench
