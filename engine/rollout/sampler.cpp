#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/text/reasoning.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/sampling/sampling.hpp>

namespace troupe {
namespace {

std::int64_t length_limit(const RunConfig::Rollout& rollout, const Task& task, std::size_t sample) {
  if (rollout.lengths.empty()) return rollout.max_new_tokens;
  const std::size_t turn = (task.row * task.samples + sample) % rollout.lengths.size();
  return std::min(rollout.max_new_tokens, rollout.lengths[turn]);
}

/// The earliest stop string, as a part of `text`, among those that reach past the first `old_size` bytes.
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

/// Fills in the texts of a sample that has stopped. `said` is its last turn.
void set_texts(Trajectory& sample, std::span<const std::int32_t> said, const Tokenizer& tokenizer) {
  sample.text = tokenizer.decode(said, true, sample.text.size());
  if (sample.stop == Stop::end_token) said = said.first(said.size() - 1);
  sample.tagged_text.clear();
  if (std::ranges::none_of(said, [&](std::int32_t token) { return tokenizer.is_special(token); })) return;
  sample.tagged_text = tokenizer.decode(said, false);
  if (const std::size_t at = sample.tagged_text.rfind(sample.stop_text);
      !sample.stop_text.empty() && at != std::string::npos) {
    sample.tagged_text.resize(at + sample.stop_text.size());
  }
  if (tokenizer.is_special(said.back())) sample.stop_text.clear();
}

}  // namespace

Sampler::Sampler(const Model& model, const RunConfig& config, CacheSize size, bool has_tools)
    : model_(model),
      config_(config),
      scheduler_({.cache = size,
                  .max_sequences = config.rollout.max_sequences,
                  .prefill_tokens = uses_gpu(config) ? gpu_prefill_tokens : Scheduler::Options().prefill_tokens,
                  .partial_rollout = config.sync.partial_rollout,
                  .recompute_on_swap = config.sync.recompute_kv_cache,
                  .deterministic = config.run.deterministic,
                  .steps_before_held_out = staleness_in_use(config) + 1}),
      size_(size),
      has_tools_(has_tools) {
  ensure((size.states > 0) == (model.spec.state.recurrent_layers > 0),
         "a cache has slots exactly if the model needs them");
}

bool Sampler::record_graphs(std::span<const Parameters* const> copies) {
  if (!cache_) cache_.emplace(model_.spec.state, size_, copies.front()->options());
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

std::optional<std::vector<Group>> Sampler::step(const Parameters& weights, const LayerHook& between_layers) {
  Scheduler::Step step = scheduler_.next_step();
  if (step.tokens.empty()) return std::nullopt;
  // A CUDA graph has no layers to call it between.
  if (between_layers) between_layers();
  const StepInput input{std::move(step.tokens), std::move(step.positions), std::move(step.outputs)};
  if (!cache_) cache_.emplace(model_.spec.state, size_, weights.options());
  const at::Tensor logits = cache_->extend(weights, input, step.batch, between_layers);

  std::vector<DrawOrder> orders;
  std::vector<std::pair<Group*, std::size_t>> samples;
  for (std::int64_t row = 0; row < std::ssize(step.draws); ++row) {
    const auto& [group, first, count] = step.draws[row];
    const Task& task = group->task;
    for (std::size_t i = first; i < first + count; ++i) {
      samples.emplace_back(group, i);
      orders.push_back({row,
                        {task.temperature, config_.rollout.top_k, config_.rollout.top_p},
                        random_uniform({config_.run.seed, task.epoch, task.row, static_cast<std::int64_t>(i),
                                        std::ssize(group->samples[i].tokens)})});
    }
  }
  const std::vector<Draw> draws = draw_tokens(logits, orders);
  gpu::synchronize(weights.device());
  for (std::size_t i = 0; i < draws.size(); ++i) append(*samples[i].first, samples[i].second, draws[i]);
  tokens_drawn_ += std::ssize(draws);
  return scheduler_.collect();
}

std::vector<Group> Sampler::resume(Reply reply) {
  Trajectory* sample = scheduler_.find(reply.task, reply.sample);
  if (sample == nullptr) return {};
  ensure(sample->stop == Stop::tools, "a reply is to a turn");
  sample->stop = reply.stop;
  if (reply.stop == Stop::none || reply.rewind_to > 0) sample->text = sample->stop_text = sample->tagged_text = "";
  if (reply.rewind_to > 0) scheduler_.rewind(reply.task, reply.sample, reply.rewind_to);
  if (reply.stop == Stop::none) {
    sample->tokens.insert(sample->tokens.end(), reply.tokens.begin(), reply.tokens.end());
    sample->logprobs.resize(sample->tokens.size(), 0);
    sample->versions.resize(sample->tokens.size(), std::int64_t{sample->versions.back()});
    sample->loss_mask.resize(sample->tokens.size(), 0);
    return {};
  }
  sample->messages = std::move(reply.messages);
  sample->notes = std::move(reply.notes);
  sample->reward = reply.reward;
  sample->details = std::move(reply.details);
  return scheduler_.collect();
}

void Sampler::append(Group& group, std::size_t index, Draw draw) {
  Trajectory& sample = group.samples[index];
  const RunConfig::Rollout& rollout = config_.rollout;
  const std::int64_t limit = length_limit(rollout, group.task, index);
  const auto [token, logprob] = draw;
  sample.tokens.push_back(token);
  sample.logprobs.push_back(logprob);
  sample.versions.push_back(scheduler_.version());
  sample.loss_mask.push_back(1);

  const std::size_t old_size = sample.text.size();
  const bool ends = !rollout.ignore_eos && std::ranges::count(model_.end_tokens, token) > 0;
  if (!ends) sample.text += model_.tokenizer.token_bytes(token);
  if (const auto stop = find_stop(sample.text, old_size, rollout.stop); !stop.empty()) {
    sample.stop_text = stop;
    sample.text.resize(stop.data() - sample.text.data());
    sample.stop = Stop::stop_string;
  } else if (ends) {
    sample.stop = Stop::end_token;
  } else {
    // A special token can match a stop string, but is no part of the text.
    if (model_.tokenizer.is_special(token)) sample.text.resize(old_size);
    if (std::ssize(sample.tokens) >= limit) sample.stop = Stop::length;
  }
  if (sample.stop == Stop::none) return;
  const auto& mask = sample.loss_mask;
  const auto said = std::span(sample.tokens).last(std::ranges::find(mask.rbegin(), mask.rend(), 0) - mask.rbegin());
  set_texts(sample, said, model_.tokenizer);
  const auto before = std::span(sample.tokens).first(sample.tokens.size() - said.size());
  sample.starts_in_reasoning =
      opens_reasoning(before.empty() ? std::span(group.task.prompt) : before, model_.tokenizer);
  if (!has_tools_) return;
  turns_.push_back({group.task,
                    static_cast<std::int64_t>(index),
                    {said.begin(), said.end()},
                    std::exchange(sample.stop, Stop::tools),
                    limit - std::ssize(sample.tokens)});
  turns_.back().task.prompt = {};
}

}  // namespace troupe
