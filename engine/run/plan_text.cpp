#include <algorithm>

#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/run/plan.hpp>
#include <troupe/engine/train/optimizer.hpp>

namespace troupe {
namespace {

std::string_view mode_of(const RunConfig::Sync& sync) {
  if (sync.max_staleness == 0) return "on-policy";
  if (sync.max_staleness < sync.every_steps) return "streaming";
  return sync.partial_rollout ? "fully asynchronous" : "stale samples";
}

std::string describe(const Dataset& data, std::string_view kind, std::int64_t limit) {
  std::string text = fmt::format("{} {} prompts", data.prompts.size(), kind);
  if (data.skipped > 0) text += fmt::format(" ({} more skipped: over {} tokens)", data.skipped, limit);
  return text;
}

/// The values that the backward pass needs of one token: each projection's input, each norm's, and what attention and
/// the activation take.
std::int64_t activations_per_token(const ModelSpec& spec) {
  const auto sides = [&](Affine projection) {
    const auto& shape = spec.parameters[projection.weight].shape;
    return shape[0] + shape[1];
  };
  const LayerSpec& layer = spec.layers.front();
  return std::ssize(spec.layers) *
         (sides(layer.qkv) + sides(layer.attention_out) + sides(layer.mlp_in) + sides(layer.mlp_out));
}

}  // namespace

std::string describe_plan(const Plan& plan) {
  const RunConfig& config = plan.config;
  const auto millions = static_cast<double>(plan.model.spec.parameter_count()) / 1e6;
  std::string text = fmt::format("model   {}: {}, {:.{}f}M parameters, float32 on the CPU\n",
                                 plan.resume ? plan.model.folder.string() : config.model.path, plan.model.spec.family,
                                 millions, millions < 10 ? 2 : 0);
  text += fmt::format("data    {}, {}\n", describe(plan.train, "training", plan.prompt_limit),
                      describe(plan.held_out, "held-out", plan.prompt_limit));
  text += fmt::format("steps   {} of {} prompts x {} samples; {}, staleness at most {}\n", plan.end.step,
                      config.trainer.prompts_per_step, config.algorithm.group_size, mode_of(config.sync),
                      config.sync.max_staleness.value_or(0));
  if (config.trainer.ranks > 1 || config.rollout.workers > 1 || config.rollout.dtype != "float32") {
    text += fmt::format("roles   trainer x {}, rollout x {} with {} weights\n", config.trainer.ranks,
                        config.rollout.workers, config.rollout.dtype);
  }
  text += fmt::format("folder  {}", config.run.dir);
  if (plan.resume) text += fmt::format(", resuming after step {}", plan.resume->step);
  if (config.algorithm.group_size == 1)
    text += "\nwarning: a group of one has no advantage, so nothing will be learned";
  return text;
}

std::string describe_memory(const Plan& plan) {
  const RunConfig& config = plan.config;
  const ModelSpec& spec = plan.model.spec;
  const auto mib = [](double values) { return values * sizeof(float) / (1 << 20); };
  const double weights = mib(static_cast<double>(spec.parameter_count()));
  const double moments = weights * static_cast<double>(moment_prefixes(config.trainer).size());

  const auto sequence = static_cast<double>(plan.train.longest + config.rollout.max_new_tokens);
  const double step_tokens =
      static_cast<double>(config.trainer.prompts_per_step) *
      static_cast<double>(plan.train.longest + config.algorithm.group_size * config.rollout.max_new_tokens);
  const double tokens = std::clamp(static_cast<double>(config.trainer.micro_batch_tokens), sequence, step_tokens);
  const double activations = mib(tokens * static_cast<double>(activations_per_token(spec)));
  const double cache = static_cast<double>(plan.kv_pages) * kv_page_mib(spec);

  const bool copies_gradients = config.trainer.ranks > 1 && !config.trainer.gradient_as_bucket_view;
  const double with_gradients = (copies_gradients ? 3 : 2) * weights;
  const double trainer = static_cast<double>(config.trainer.ranks) * (with_gradients + moments + activations);
  const double rollout = static_cast<double>(config.rollout.workers) * (2 * weights + cache);
  const double buckets = config.rollout.dtype == "float32" ? weights : weights / 2;
  const double engine = buckets + weights + moments;
  return fmt::format(
      "memory, at most about {:.0f} MiB\n"
      "  trainer x {:<3}      {:7.0f}  each: weights and gradients {:.0f}, optimizer {:.0f}, activations {:.0f}\n"
      "  rollout x {:<3}      {:7.0f}  each: weights and their shadow {:.0f}, KV cache up to {:.0f}\n"
      "  checkpoint engine  {:7.0f}  buckets {:.0f}, and {:.0f} while a checkpoint is written in mid-run",
      trainer + rollout + engine, config.trainer.ranks, trainer, with_gradients, moments, activations,
      config.rollout.workers, rollout, 2 * weights, cache, engine, buckets, weights + moments);
}

}  // namespace troupe
