#include <algorithm>

#include <ATen/ops/tensor.h>

#include <troupe/engine/train/advantages.hpp>
#include <troupe/engine/train/critic.hpp>
#include <troupe/models/heads/value.hpp>

namespace troupe {

void Critic::Moments::add(std::span<const float> values) {
  for (const double value : values) add({1, value, value * value});
}

void Critic::Moments::add(const Moments& other) {
  count += other.count;
  sum += other.sum;
  squares += other.squares;
}

double Critic::Moments::variance() const { return std::max(0.0, squares - sum * mean()) / std::max(1.0, count - 1); }

void Critic::Sums::add(const Sums& other) {
  advantages.add(other.advantages);
  returns.add(other.returns);
  loss += other.loss;
  clipped += other.clipped;
  squares += other.squares;
}

Critic::Critic(const ModelSpec& spec, const RunConfig& config, const RankGroups& groups, std::int64_t updates,
               at::Device device)
    : config_(config), groups_(groups), learner_(spec, config, groups, updates, device, critic_prefix) {}

Critic::Targets Critic::targets_of(MicroBatch& batch, std::vector<float> values, std::vector<float> rewards) {
  rewards.resize(values.size());
  for (float& reward : rewards) reward = -reward;
  batch.advantages.clear();
  for (const Return& sample : batch.samples) {
    const std::size_t first = batch.advantages.size();
    const auto own = std::span(rewards).subspan(first, sample.tokens);
    own.back() += static_cast<float>(batch.later_tokens == 0 ? sample.score : from_later_piece_);
    std::ranges::copy(estimate_gae(own, std::span(values).subspan(first, sample.tokens), config_.algorithm.gamma,
                                   config_.algorithm.lambda),
                      std::back_inserter(batch.advantages));
  }
  const AlgorithmConfig& algorithm = config_.algorithm;
  from_later_piece_ = algorithm.gamma * (values.front() + algorithm.lambda * batch.advantages.front());
  std::vector<float> returns(values.size());
  std::ranges::transform(values, batch.advantages, returns.begin(), std::plus());
  return {std::move(values), std::move(returns)};
}

std::vector<float> Critic::slopes_of(std::span<const float> values, const Targets& targets, Sums& sums) const {
  const double clip = config_.critic.clip > 0 ? config_.critic.clip : HUGE_VAL;
  std::vector<float> slopes(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double value = values[i], error = value - targets.returns[i];
    const double held_error =
        std::clamp(value, targets.values[i] - clip, targets.values[i] + clip) - targets.returns[i];
    const bool is_held = std::abs(held_error) > std::abs(error);
    slopes[i] = is_held ? 0 : static_cast<float>(error);
    sums.loss += (is_held ? held_error * held_error : error * error) / 2;
    sums.clipped += is_held ? 1 : 0;
  }
  sums.returns.add(targets.returns);
  return slopes;
}

void Critic::work(std::deque<MicroBatch>& batches, const Penalties& penalties, const LayerHook& between_layers) {
  if (next_ == batches.size()) return end_epoch(batches);
  // It goes from the last to the first, since a piece of a tree needs the advantages of the piece after it.
  MicroBatch& batch = batches[batches.size() - 1 - next_];
  const bool is_first = targets_.size() == next_;
  const std::vector<float> paid = is_first ? penalties(batch) : std::vector<float>();
  Sums sums;
  const auto slopes = [&](const at::Tensor& on_device) {
    const at::Tensor on_host = on_device.cpu().contiguous();
    const std::span<const float> values = values_of(on_host);
    if (is_first) targets_.push_back(targets_of(batch, {values.begin(), values.end()}, paid));
    return at::tensor(slopes_of(values, targets_[next_], sums)).mul_(batch.idle ? 0 : 1).to(on_device.device());
  };
  score_rows(learner_.model().whole(), batch.forest, batch.targets.rows,
             learner_.training_pass(between_layers, next_ + 1 == batches.size()), slopes);
  sums.advantages.add(batch.advantages);
  if (!batch.idle && Mesh(config_.trainer, groups_.rank).counts_batch()) sums_.add(sums);
  ++next_;
}

void Critic::end_epoch(std::deque<MicroBatch>& batches) {
  learner_.sum_gradients();
  sums_.squares = learner_.own_squares();
  last_ = groups_.join(std::exchange(sums_, {}));
  next_ = 0;
  if (epochs_left_-- == config_.critic.epochs) {
    first_ = last_;
    const double mean = first_.advantages.mean(), scale = 1 / std::sqrt(first_.advantages.variance() + 1e-8);
    for (MicroBatch& batch : batches) {
      for (float& advantage : batch.advantages)
        advantage = batch.idle ? 0 : static_cast<float>((advantage - mean) * scale);
    }
  }
  is_sound_ = std::isfinite(last_.squares) && std::isfinite(last_.loss);
  if (!is_sound_ || last_.returns.count == 0) epochs_left_ = 0;
  if (epochs_left_ == 0) return;
  learner_.remember();
  learner_.update(config_.critic.learning_rate, last_.norm(), last_.returns.count);
  learner_.clear_gradients();
}

void Critic::finish_step(StepReport& report) {
  if (report.skipped.empty()) learner_.update(config_.critic.learning_rate, last_.norm(), last_.returns.count);
  learner_.clear_gradients();
  learner_.forget();
  targets_.clear();
  report.value_loss = first_.loss / first_.returns.count;
  report.value_grad_norm = first_.norm();
  report.value_mean = first_.returns.mean() - first_.advantages.mean();
  // An advantage is a return less its value.
  if (first_.returns.variance() > 0)
    report.explained_variance = 1 - first_.advantages.variance() / first_.returns.variance();
  report.value_clip_fraction = last_.clipped / last_.returns.count;
}

}  // namespace troupe
