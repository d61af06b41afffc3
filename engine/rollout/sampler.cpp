#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/rollout/sampler_ranks.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/text/reasoning.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe {
namespace {

std::vector<DrawOrder> orders_of(const Scheduler::Step& step, const RunConfig& config) {
  std::vector<DrawOrder> orders;
  for (std::int64_t row = 0; row < std::ssize(step.draws); ++row) {
    const auto& [group, first, count, call, prompt] = step.draws[row];
    if (call != nullptr) {
      const Sampling& own = call->order.sampling;
      orders.push_back(
          {row, own.distribution, random_uniform({call->order.seed, std::ssize(call->answer.completion.tokens)})});
      continue;
    }
    const Task& task = group->task;
    for (std::size_t i = first; i < first + count; ++i) {
      orders.push_back({row, distribution_of(config, task.temperature, task.held_out),
                        random_uniform({config.run.seed, task.epoch, task.row, static_cast<std::int64_t>(i),
                                        std::ssize(group->samples[i].tokens)})});
    }
  }
  return orders;
}

bool wants_alternatives(const Scheduler::Draws& row) {
  return row.call != nullptr && row.call->order.sampling.alternatives > 0;
}

/// Adds the likeliest tokens of a row of logits to the call's answer, with their log-probs as draw_token() gives those.
void add_alternatives(Scheduler::Call& call, const at::Tensor& logits) {
  const Sampling& sampling = call.order.sampling;
  const double temperature = sampling.distribution.temperature;
  const at::Tensor scaled = logits.cpu().div(temperature == 0 ? 1 : temperature);
  const auto [logprobs, tokens] = scaled.log_softmax(0).topk(std::min(sampling.alternatives, logits.numel()));
  for (std::int64_t i = 0; i < tokens.numel(); ++i) {
    call.answer.alternatives.push_back(
        {static_cast<std::int32_t>(tokens.const_data_ptr<std::int64_t>()[i]), logprobs.const_data_ptr<float>()[i]});
  }
}

/// Returns the earliest stop string, as a part of `text`, among those that reach past the first `old_size` bytes.
std::string_view find_stop(std::string_view text, std::size_t old_size, const std::vector<std::string>& stops) {
  std::string_view first;
  for (const std::string& stop : stops) {
    const std::size_t at = text.find(stop, old_size - std::min(old_size, stop.size()));
    if (at != std::string_view::npos && (first.empty() || &text[at] < first.data()))
      first = text.substr(at, stop.size());
  }
  return first;
}

/// Whether the turn that these tokens end in has opened reasoning. A special token marks where that turn began, so a
/// tag that an earlier message only mentions does not count.
bool opens_reasoning(std::span<const std::int32_t> tokens, const Tokenizer& tokenizer) {
  const auto start = std::ranges::find_if(tokens.rbegin(), tokens.rend(), [&](std::int32_t token) {
    return tokenizer.is_special(token) && !is_reasoning_tag(tokenizer.token_bytes(token));
  });
  return ends_in_reasoning(tokenizer.decode(tokens.last(start - tokens.rbegin()), false));
}

/// Fills in the texts of a sample that has stopped.
void set_texts(Trajectory& sample, const Tokenizer& tokenizer) {
  std::span<const std::int32_t> said = sample.tokens;
  sample.text = tokenizer.decode(said, true, sample.text.size());
  if (sample.stop == Stop::end_token) said = said.first(said.size() - 1);
  if (std::ranges::none_of(said, [&](std::int32_t token) { return tokenizer.is_special(token); })) return;
  sample.tagged_text = tokenizer.decode(said, false);
  if (const std::size_t at = sample.tagged_text.rfind(sample.stop_text);
      !sample.stop_text.empty() && at != std::string::npos) {
    sample.tagged_text.resize(at + sample.stop_text.size());
  }
  if (tokenizer.is_special(said.back())) sample.stop_text.clear();
}

}  // namespace

Sampler::Sampler(const Model& model, const RunConfig& config, CacheSize size, std::int64_t max_episodes,
                 std::int64_t kept_branches)
    : model_(model),
      config_(config),
      scheduler_({.cache = size,
                  .max_sequences = config.rollout.max_sequences,
                  .prefill_tokens = uses_gpu(config) ? gpu_prefill_tokens : Scheduler::Options().prefill_tokens,
                  .partial_rollout = config.sync.partial_rollout,
                  .recompute_on_swap = config.sync.recompute_kv_cache,
                  .deterministic = config.run.deterministic,
                  .steps_before_held_out = staleness_in_use(config) + 1,
                  .max_episodes = max_episodes,
                  .kept_branches = kept_branches,
                  .updates_in_place = updates_in_place(config)}),
      size_(size) {
  ensure((size.states > 0) == (model.spec.state.recurrent_layers > 0),
         "a cache has slots exactly if the model needs them");
  if (model.spec.routing.layers > 0 && config.algorithm.routing_replay)
    routes_ = std::make_unique<RouteStore>(model.spec.routing);
}

bool Sampler::record_graphs(std::span<const Parameters* const> copies) {
  if (!cache_) cache_.emplace(copies.front()->spec().state, size_, copies.front()->options());
  try {
    cache_->record_graphs(copies, config_.rollout.max_sequences);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

void Sampler::release_cache() {
  ensure(!scheduler_.has_work(), "the KV cache is released when it holds nothing");
  cache_.reset();
}

void Sampler::note_routes(const Scheduler::Step& step, std::span<const std::int64_t> outputs,
                          std::span<const std::uint16_t> routes) {
  const std::int64_t width = model_.spec.routing.width();
  routes_->store(step.batch, routes);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const auto& [group, first, count, call, prompt] = step.draws[i];
    if (prompt == nullptr) {
      Trajectory& sample = call != nullptr ? call->answer.completion : group->samples[first];
      std::ranges::copy(routes.subspan(outputs[i] * width, width), sample.routes.end() - width);
    } else if (call != nullptr) {
      call->answer.prompt_routes = routes_->of_prompt(*prompt, std::min(call->order.unrouted, prompt->tokens));
    } else {
      group->task.routes = routes_->of_prompt(*prompt, prompt->tokens);
    }
  }
}

std::optional<std::vector<Group>> Sampler::step(const Parameters& weights, const LayerHook& between_layers,
                                                const SamplerRanks* ranks) {
  Scheduler::Step step = scheduler_.next_step();
  if (step.tokens.empty()) return std::nullopt;
  // A CUDA graph has no layers to call it between.
  if (between_layers) between_layers();
  const std::vector<DrawOrder> orders = orders_of(step, config_);
  StepInput input{step.tokens, std::move(step.positions), step.outputs};
  if (std::ranges::none_of(step.draws, wants_alternatives)) input.orders = orders;
  if (!cache_) cache_.emplace(weights.spec().state, size_, weights.options());
  if (ranks != nullptr) ranks->send(RankOrder::step(input, step.batch));
  StepOutput output;
  const auto run = [&](LinearHook hook) {
    output = cache_->extend(weights, input, step.batch,
                            {.between_layers = between_layers,
                             .tp_group = ranks != nullptr ? &ranks->tp_group() : nullptr,
                             .around_linear = std::move(hook)});
  };
  recorder_ ? recorder_->record(step, scheduler_.version(), run) : run({});
  const auto& [logits, drawn, routes] = output;

  for (std::int64_t row = 0; row < std::ssize(step.draws); ++row) {
    if (wants_alternatives(step.draws[row])) add_alternatives(*step.draws[row].call, logits[row]);
  }
  const std::vector<Draw> draws = drawn.defined() ? draws_on_host(drawn) : draw_tokens(logits, orders);
  // Draws have waited for the device already.
  if (draws.empty()) gpu::synchronize(weights.device());
  if (routes_) note_routes(step, input.outputs, routes_on_host(routes));
  auto draw = draws.begin();
  const RunConfig::Rollout& rollout = config_.rollout;
  Sampling of_run{.stop = rollout.stop, .ignore_eos = rollout.ignore_eos};
  for (const auto& [group, first, count, call, prompt] : step.draws) {
    if (call != nullptr) {
      append(call->answer.completion, *draw++, std::span(call->order.prompt).first(call->prompt_tokens),
             call->order.sampling);
      continue;
    }
    for (std::size_t i = first; i < first + count; ++i) {
      of_run.max_tokens = length_limit(rollout, group->task.row, group->task.samples, static_cast<std::int64_t>(i));
      append(group->samples[i], *draw++, group->task.prompt, of_run);
    }
  }
  tokens_drawn_ += std::ssize(draws);
  return scheduler_.collect();
}

void Sampler::append(Trajectory& sample, Draw draw, std::span<const std::int32_t> prompt,
                     const Sampling& sampling) const {
  const auto [token, logprob] = draw;
  sample.tokens.push_back(token);
  sample.logprobs.push_back(logprob);
  sample.versions.push_back(scheduler_.version());
  sample.loss_mask.push_back(1);
  if (routes_) sample.routes.resize(sample.tokens.size() * model_.spec.routing.width(), no_expert);

  const std::size_t old_size = sample.text.size();
  const bool ends = (!sampling.ignore_eos && std::ranges::count(model_.end_tokens, token) > 0) ||
                    std::ranges::count(sampling.stop_tokens, token) > 0;
  if (!ends) sample.text += model_.tokenizer.token_bytes(token);
  if (const auto stop = find_stop(sample.text, old_size, sampling.stop); !stop.empty()) {
    sample.stop_text = stop;
    sample.text.resize(stop.data() - sample.text.data());
    sample.stop = Stop::stop_string;
  } else if (ends) {
    sample.stop = Stop::end_token;
  } else {
    // A special token can match a stop string, but is no part of the text.
    if (model_.tokenizer.is_special(token)) sample.text.resize(old_size);
    if (std::ssize(sample.tokens) >= sampling.max_tokens) sample.stop = Stop::length;
  }
  if (sample.stop == Stop::none) return;
  set_texts(sample, model_.tokenizer);
  sample.starts_in_reasoning = opens_reasoning(prompt, model_.tokenizer);
}

}  // namespace troupe
