#include <map>

#include <troupe/engine/config/device.hpp>
#include <troupe/engine/inference/inference.hpp>
#include <troupe/engine/memory/sizing.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>
#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

constexpr std::int64_t scoring_batch_tokens = 2048;

void check_context(const Model& model, const Row& row, std::int64_t prompt, std::int64_t completion,
                   std::string_view mend) {
  if (prompt + completion <= model.spec.context) return;
  throw InputError("{}: {} + {} tokens do not fit the model's {} positions. {}", row.where, prompt, completion,
                   model.spec.context, mend);
}

/// Files in 16 bits stay so, which changes no result.
c10::ScalarType packed_type(const Model& model, const RunConfig& config) {
  for (const auto& [name, type] : {std::pair("BF16", at::kBFloat16), std::pair("F16", at::kHalf)}) {
    const auto has_it = [name](const TensorSource& tensor) { return tensor.dtype == name || tensor.shape.size() != 2; };
    if (config.rollout.dtype == "float32" && std::ranges::all_of(model.weights, has_it)) return type;
  }
  return troupe::packed_type(config);
}

}  // namespace

std::unique_ptr<Weights> load_for_decoding(const Model& model, const RunConfig& config, c10::Device device) {
  WeightOptions options = decoding_options(config, device);
  options.packed_type = packed_type(model, config);
  auto exact = std::make_unique<Weights>(model.spec, options);
  exact->load(model.weights);
  if (config.rollout.quantization == "none") return exact;
  auto rounded = std::make_unique<Weights>(model.spec, resident_options(config, device));
  rounded->copy_from(*exact);
  return rounded;
}

void size_for_device(const Model& model, RunConfig& config, c10::Device device, std::int64_t longest_prompt) {
  if (device.is_cpu()) return;
  const double spare_mib = gpu::driver()->free_mib(device) - (1 - usable_share) * gpu::info(device).memory_mib;
  size_sampler(config.rollout, spare_mib, kv_sequence_mib(model.spec, config, longest_prompt));
}

void generate(const Model& model, const std::vector<Row>& rows, RunConfig config, c10::Device device,
              double temperature, const std::function<void(const Group&)>& done) {
  PromptEncoder encoder(model);
  std::int64_t longest = 0;
  for (const Row& row : rows) {
    const std::int64_t length = std::ssize(encoder.prompt(row));
    check_context(model, row, length, config.rollout.max_new_tokens, "Shorten the prompt, or lower --max-new-tokens");
    longest = std::max(longest, length);
  }
  grow_default_cache(model.spec, config, longest);
  if (config.rollout.kv_cache_mib > 0) require_one_sequence(model.spec, config, longest);
  const std::unique_ptr<Weights> weights = load_for_decoding(model, config, device);
  size_for_device(model, config, device, longest);
  if (!device.is_cpu())
    config.rollout.max_sequences =
        std::min(config.rollout.max_sequences, std::ssize(rows) * config.algorithm.group_size);
  Sampler sampler(model, config, cache_size(model.spec, config, longest));
  sampler.record_graphs(std::array<const Parameters*, 1>{weights.get()});
  sampler.scheduler().swapped(0);

  std::map<std::int64_t, Group> ahead;
  const std::int64_t window = 2 * config.rollout.max_sequences;
  for (std::int64_t submitted = 0, given = 0; given < std::ssize(rows);) {
    for (; submitted < std::min(std::ssize(rows), given + window); ++submitted) {
      sampler.scheduler().submit({.row = submitted,
                                  .samples = config.algorithm.group_size,
                                  .temperature = temperature,
                                  .prompt = encoder.prompt(rows[submitted])});
    }
    auto complete = sampler.step(*weights);
    if (!complete) throw Error("internal error: the sampler has requests but no work");
    for (Group& group : *complete) ahead.emplace(group.task.row, std::move(group));
    for (; ahead.contains(given); ++given) done(ahead.extract(given).mapped());
  }
}

void score_texts(const Model& model, const std::vector<Row>& rows, const RunConfig& config, c10::Device device,
                 double temperature, const std::function<void(const ScoredText&)>& done) {
  PromptEncoder encoder(model);
  std::vector<ScoredText> texts;
  std::deque<Group> pending;
  for (const Row& row : rows) {
    ScoredText text{encoder.prompt(row), encoder.continuation(row.answer, row.where)};
    const std::size_t count = text.completion_ids.size();
    check_context(model, row, std::ssize(text.prompt_ids), std::ssize(text.completion_ids), "Shorten the row");
    const Trajectory sample{text.completion_ids, std::vector<float>(count), std::vector<std::int64_t>(count),
                            std::vector<std::uint8_t>(count, 1)};
    pending.push_back({{.prompt = text.prompt_ids}, {sample}});
    texts.push_back(std::move(text));
  }
  Weights weights(model.spec, {.trained_type = trainer_type(config), .device = device});
  weights.load(model.weights);

  for (auto text = texts.begin(); !pending.empty();) {
    const MicroBatch batch = take_micro_batch(pending, scoring_batch_tokens);
    const auto logprobs = score_tokens(weights, batch.forest, batch.targets, {temperature}).logprob.cpu();
    if (!logprobs.isfinite().all().item<bool>())
      throw Error("the model's logits are not finite: its weights are damaged");
    const auto* next = logprobs.const_data_ptr<float>();
    for (; text != texts.end() - std::ssize(pending); ++text) {
      text->logprobs.assign(next, next + text->completion_ids.size());
      next += text->completion_ids.size();
      done(*text);
    }
  }
}

}  // namespace troupe
