#include <algorithm>
#include <cmath>

#include <troupe/engine/config/device.hpp>
#include <troupe/engine/stages/scoring_model.hpp>
#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/models/heads/value.hpp>

namespace troupe {
namespace {

std::vector<float> finite_values(const at::Tensor& on_device) {
  const at::Tensor values = on_device.cpu().contiguous();
  if (!values.isfinite().all().item<bool>()) throw Error("its model's outputs are not finite: the weights are damaged");
  const std::span all(values.const_data_ptr<float>(), values.numel());
  return {all.begin(), all.end()};
}

}  // namespace

ScoringModel::ScoringModel(const Model& model, const RunConfig& config, std::chrono::year_month_day date,
                           at::Device device, LayerHook between_layers)
    : model_(model),
      config_(config),
      weights_(model.spec, {.trained_type = trainer_type(config), .device = device}),
      options_{.between_layers = std::move(between_layers)} {
  if (model.spec.has_value_head) input_.emplace(model, date);
}

std::vector<std::vector<float>> ScoringModel::logprobs(const Group& group) {
  if (input_) throw InputError("its model is a sequence classifier, which has scores() but no logprobs()");
  // The policy's output layer may be wider than this model's, and then has spare ids that this one lacks.
  const auto last_id = static_cast<std::int32_t>(model_.spec.vocabulary - 1);
  Group known = group;
  for (std::int32_t& token : known.task.prompt) token = std::min(token, last_id);
  for (Trajectory& sample : known.samples) {
    for (std::int32_t& token : sample.tokens) token = std::min(token, last_id);
  }
  const VocabularyHead head{.temperature = group.task.temperature > 0 ? group.task.temperature : 1,
                            .use_tma = config_.kernels.use_tma.value_or(true)};
  std::vector<float> all;
  for (const MicroBatch& batch : pack({std::move(known)}, config_.trainer.micro_batch_tokens)) {
    std::ranges::copy(finite_values(score_tokens(weights_, batch.forest, batch.targets, head, options_).logprob),
                      std::back_inserter(all));
  }
  std::vector<std::vector<float>> by_sample;
  auto next = all.begin();
  for (const Trajectory& sample : group.samples) {
    std::vector<float>& own = by_sample.emplace_back();
    for (const std::uint8_t is_trained : sample.loss_mask) own.push_back(is_trained != 0 ? *next++ : 0);
  }
  return by_sample;
}

std::vector<double> ScoringModel::scores(const Group& group) {
  if (!input_) throw InputError("its model is a language model, which has logprobs() but no scores()");
  std::vector<double> scores(group.samples.size(), NAN);
  Forest forest;
  std::vector<std::int64_t> rows;
  std::vector<std::size_t> samples;
  const auto run = [&] {
    if (rows.empty()) return;
    const std::vector<float> values =
        finite_values(score_rows(weights_, std::exchange(forest, {}), std::exchange(rows, {}), options_));
    for (std::size_t i = 0; i < values.size(); ++i) scores[samples[i]] = values[i];
    samples.clear();
  };
  for (std::size_t i = 0; i < group.samples.size(); ++i) {
    if (group.samples[i].is_scored) continue;
    const std::vector<std::int32_t> ids = input_->encode(group.task, group.samples[i]);
    if (std::ssize(ids) > model_.spec.context) continue;
    if (forest.rows() + std::ssize(ids) - forest.shared_tokens(ids) > config_.trainer.micro_batch_tokens) run();
    const int segment = forest.add_sequence(ids);
    rows.push_back(forest.segments()[segment].end_row() - 1);
    samples.push_back(i);
  }
  run();
  return scores;
}

}  // namespace troupe
