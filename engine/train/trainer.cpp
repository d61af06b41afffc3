#include <algorithm>
#include <cmath>
#include <cstring>

#include <ATen/ops/tensor.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/models/adapters.hpp>
#include <troupe/models/recording.hpp>

namespace troupe {
namespace {

double total(const at::Tensor& values) { return values.sum(at::kDouble).item<double>(); }

double mean(double sum, auto count) {
  return count > 0 ? sum / static_cast<double>(count) : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

Trainer::Trainer(const ModelSpec& spec, const RunConfig& config, Start start, RankGroups groups, at::Device device,
                 LossFunction own_loss, const ModelSpec* critic)
    : config_(config),
      algorithm_(config, {.loss = std::move(own_loss)}),
      mesh_(config.trainer, groups.rank),
      groups_(std::move(groups)),
      device_(device),
      policy_(spec, config, groups_, start.updates, device),
      version_(start.step),
      last_step_(start.last_step) {
  require_kernels(config, spec.width, device);
  if (copies_reference(config)) {
    reference_spec_ = std::make_unique<ModelSpec>(frozen(spec));
    reference_ = std::make_unique<ShardedModel>(*reference_spec_, config, mesh_, groups_, device, reference_prefix);
  }
  if (critic != nullptr) critic_ = std::make_unique<Critic>(*critic, config, groups_, start.critic_updates, device);
  gpu::synchronize(device_);
}

std::vector<Weights*> Trainer::targets() {
  std::vector targets = policy_.state();
  if (reference_) targets.push_back(&reference_->stored());
  if (critic_) std::ranges::copy(critic_->learner().state(), std::back_inserter(targets));
  return targets;
}

TensorSources Trainer::original(const std::string& dtype) {
  const Weights& holder = reference_ ? reference_->stored() : weights();
  TensorSources tensors = holder.sources(dtype, mesh_.share().trained_rows, Subset::frozen);
  for (TensorSource& tensor : tensors) tensor.name.erase(0, reference_ ? std::strlen(reference_prefix) : 0);
  return tensors;
}

void Trainer::onload() {
  policy_.model().onload();
  if (reference_) reference_->onload();
  if (critic_) critic_->learner().model().onload();
}

void Trainer::offload() {
  ensure(!has_work() && !has_all_batches_, "a trainer is offloaded between steps");
  policy_.offload();
  if (reference_) reference_->offload();
  if (critic_) critic_->learner().offload();
}

void Trainer::check_weights() {
  policy_.check_weights(version_);
  if (critic_) critic_->learner().check_weights(version_);
}

void Trainer::add(Batch batch) {
  ensure(batch.step == version_ + 1 && !has_all_batches_, "a trainer gets one step at a time");
  ensure(!is_offloaded(), "a trainer is resident for a step");
  is_held_out_ = batch.held_out;
  divisor_ = algorithm_.divisor(batch.trainable_tokens, batch.trainable_samples);
  has_all_batches_ = batch.last;
  if (critic_ || algorithm_.kl_in_reward > 0)
    ensure(batch.last, "a critic or a KL term in the reward gets the whole step at once");
  if (critic_) {
    critic_->begin_step();
  } else if (algorithm_.kl_in_reward > 0) {
    penalties_ = std::make_unique<KlPenalties>(algorithm_, batch.groups);
  } else if (!mesh_.in_lockstep()) {
    std::ranges::move(batch.groups, std::back_inserter(pending_));
    return;
  }
  std::deque<MicroBatch> packed = pack(std::move(batch.groups), config_.trainer.micro_batch_tokens);
  ensure(!mesh_.in_lockstep() || std::ssize(packed) <= batch.passes, "the balancer has counted the passes");
  if (mesh_.meets_in_passes()) packed.resize(batch.passes, idle_micro_batch());
  queue(std::move(packed), mesh_.meets_in_passes() ? batch.pieces : 0);
}

void Trainer::queue(std::deque<MicroBatch> batches, std::int64_t pieces) {
  if (!batches.empty() && algorithm_.needs_whole_sequences() && !is_held_out_)
    batches.front().measuring_passes = std::max(pieces, std::ranges::count_if(batches, &MicroBatch::is_piece));
  std::ranges::move(batches, std::back_inserter(packed_));
}

void Trainer::measure_pieces(const LayerHook& between_layers) {
  const auto drift_of = [&](const MicroBatch& batch) {
    PassOptions options = forward_pass(policy_.model(), groups_, between_layers);
    options.replays_routes = true;
    const TokenScores scores = score_tokens(policy_.model().whole(), batch.forest, batch.targets, head(), options);
    return total(scores.logprob.cpu().sub(at::tensor(batch.sampled_logprobs)));
  };
  std::int64_t passes = std::exchange(packed_.front().measuring_passes, 0);
  double sum = 0;
  for (auto piece = packed_.begin(), first = piece; piece != packed_.end() && piece->measuring_passes == 0; ++piece) {
    if (!piece->is_piece()) continue;
    if (piece->earlier_tokens == 0) std::tie(first, sum) = std::pair(piece, 0.0);
    piece->other_drift = -drift_of(*piece);
    sum -= piece->other_drift;
    --passes;
    for (; piece->later_tokens == 0 && first <= piece; ++first) first->other_drift += sum;
  }
  // Other replicas may have more, and meet this one in every pass.
  for (; passes > 0; --passes) drift_of(idle_micro_batch());
}

VocabularyHead Trainer::head() const {
  return {.temperature = is_supervised_learning(config_) ? 1 : config_.rollout.temperature,
          .use_tma = config_.kernels.use_tma.value_or(true)};
}

at::Tensor Trainer::reference_logprobs(const MicroBatch& batch, const LayerHook& between_layers) {
  ShardedModel& model = reference_ ? *reference_ : policy_.model();
  PassOptions options = forward_pass(model, groups_, between_layers);
  options.with_adapters = false;
  return score_tokens(model.whole(), batch.forest, batch.targets, head(), options).logprob;
}

std::vector<float> Trainer::sampled_kl(const MicroBatch& batch, const LayerHook& between_layers) {
  const at::Tensor reference = reference_logprobs(batch, between_layers).cpu();
  const at::Tensor estimates = kl_estimate(algorithm_.kl, at::tensor(batch.sampled_logprobs), reference);
  if (!batch.idle && mesh_.counts_batch()) sums_.kl += total(estimates);
  const std::span values = values_of(estimates);
  return {values.begin(), values.end()};
}

void Trainer::penalize(const LayerHook& between_layers) {
  if (penalties_->measured() == packed_.size()) {
    return std::exchange(penalties_, nullptr)->apply(packed_, groups_.replicas.get(), mesh_);
  }
  const MicroBatch& batch = packed_[penalties_->measured()];
  penalties_->add(batch, sampled_kl(batch, between_layers));
}

void Trainer::run_critic(const LayerHook& between_layers) {
  const auto penalties = [&](const MicroBatch& batch) {
    std::vector<float> paid = algorithm_.kl_in_reward > 0 ? sampled_kl(batch, between_layers) : std::vector<float>();
    for (float& estimate : paid) estimate *= static_cast<float>(algorithm_.kl_in_reward);
    return paid;
  };
  critic_->work(packed_, penalties, between_layers);
  if (!critic_->has_work() && !trains_policy()) packed_.clear();
}

PassOptions Trainer::policy_pass(const MicroBatch& batch, const LayerHook& between_layers) {
  if (is_held_out_) return forward_pass(policy_.model(), groups_, between_layers);
  PassOptions options = policy_.training_pass(between_layers, has_all_batches_ && !has_work());
  if (batch.idle) return options;
  options.replays_routes = true;
  if (mesh_.tp_rank.index == 0) options.route_counts = &sums_.routes;
  // A micro-batch has the weight in the step's loss that its tokens or its samples have.
  const auto tokens = static_cast<double>(batch.trained_tokens());
  const double part = tokens / (tokens + static_cast<double>(batch.earlier_tokens + batch.later_tokens));
  const double weight = part * algorithm_.divisor(batch.trained_tokens() + batch.earlier_tokens + batch.later_tokens,
                                                  std::ssize(batch.samples));
  options.balance_weight = config_.algorithm.balance_coef * weight;
  return options;
}

void Trainer::run_policy(const LayerHook& between_layers) {
  if (packed_.empty()) queue(take_pieces(pending_, config_.trainer.micro_batch_tokens), 0);
  if (packed_.front().measuring_passes > 0) return measure_pieces(between_layers);
  const MicroBatch batch = std::move(packed_.front());
  packed_.pop_front();
  if (batch.trained_tokens() == 0) return;

  const bool needs_reference = algorithm_.kl_in_loss > 0 && !is_held_out_;
  const Objective objective(algorithm_, batch,
                            needs_reference ? reference_logprobs(batch, between_layers) : at::Tensor(), device_);
  VocabularyHead trained = head();
  if (!is_held_out_) {
    trained.loss = [&](std::int64_t first, const TokenScores& rows) { return objective.terms(first, rows).loss.sum(); };
    trained.loss_needs_all_rows = algorithm_.needs_whole_sequences();
  }
  PassOptions options = policy_pass(batch, between_layers);
  // Now and then a micro-batch is computed in full, so that the gap in the log-probs would show a fault in the sampler.
  // Version 1 is the first with an update. Only the version decides, so that a resume changes no rounding.
  constexpr std::int64_t steps_between_checks = 32;
  const bool is_check = version_ % steps_between_checks == 1 && sums_.rows == 0;
  const auto recording = recordings_ != nullptr && !is_check ? recordings_->to_replay(version_) : nullptr;
  const auto places = recording ? recording->find(batch.forest, batch.targets.rows) : Recording::Places();
  if (recording) options.around_linear = recording->player(places);
  const TokenScores scores = score_tokens(policy_.model().whole(), batch.forest, batch.targets, trained, options);
  if (batch.idle || !mesh_.counts_batch()) return;
  count(batch, objective, scores);
  sums_.rows += batch.forest.rows();
  sums_.replayed_rows += std::ssize(places.rows) - std::ranges::count(places.rows, Recording::unknown);
}

void Trainer::run_micro_batch(const LayerHook& between_layers) {
  const double started = steady_seconds();
  const EagerPages eager;
  if (penalties_) {
    penalize(between_layers);
  } else if (critic_ && critic_->has_work()) {
    run_critic(between_layers);
  } else {
    run_policy(between_layers);
  }
  gpu::synchronize(device_);
  sums_.seconds += steady_seconds() - started;
}

void Trainer::count(const MicroBatch& batch, const Objective& objective, const TokenScores& scores) {
  sums_.computed += batch.trained_tokens();
  if (is_held_out_) {
    sums_.loss -= total(scores.logprob);
    return;
  }
  const Objective::Terms terms = objective.terms(0, scores);
  const auto gap = scores.logprob.sub(objective.sampled_logprobs()).abs();
  const auto is_fresh = at::tensor(batch.oldest_versions).to(device_).eq(version_);
  if (const auto on_policy = gap.masked_select(is_fresh); on_policy.numel() > 0) {
    sums_.on_policy_gap = std::fmax(sums_.on_policy_gap, on_policy.max().item<double>());
  }
  sums_.gap += total(gap);
  if (terms.kl.defined()) sums_.kl += total(terms.kl);
  if (terms.teacher_kl.defined()) {
    const auto lacks_teacher = terms.teacher_kl.isnan();
    sums_.teacher_kl += total(terms.teacher_kl.masked_fill(lacks_teacher, 0));
    sums_.taught += total(lacks_teacher.logical_not());
  }
  sums_.loss += total(terms.loss);
  sums_.clipped += total(terms.clipped);
  sums_.left_out += total(terms.left_out);
  sums_.entropy += total(scores.entropy);
  sums_.prompt_tokens += batch.prompt_tokens;
  sums_.reused_tokens += batch.reused_tokens;
  ++sums_.micro_batches;
}

void Trainer::Sums::add(const Sums& other) {
  computed += other.computed;
  micro_batches += other.micro_batches;
  prompt_tokens += other.prompt_tokens;
  reused_tokens += other.reused_tokens;
  rows += other.rows;
  replayed_rows += other.replayed_rows;
  loss += other.loss;
  entropy += other.entropy;
  clipped += other.clipped;
  left_out += other.left_out;
  gap += other.gap;
  kl += other.kl;
  squares += other.squares;
  teacher_kl += other.teacher_kl;
  taught += other.taught;
  routes.add(other.routes);
  seconds = std::max(seconds, other.seconds);
  // The rank that came last has waited for nothing but the sum.
  reduce_seconds = std::min(reduce_seconds, other.reduce_seconds);
  peak_memory_mib = std::max(peak_memory_mib, other.peak_memory_mib);
  on_policy_gap = std::fmax(on_policy_gap, other.on_policy_gap);
}

void Trainer::reduce() {
  ensure(has_all_batches_ && !has_work(), "a step ends after its last micro-batch");
  if (trains_policy()) {
    const double started = steady_seconds();
    policy_.sum_gradients();
    const double summed = steady_seconds();
    sums_.reduce_seconds = config_.trainer.ranks > 1 ? summed - started : 0;
    sums_.squares = policy_.own_squares();
    sums_.seconds += steady_seconds() - summed;
  }
  sums_.peak_memory_mib = peak_memory_mib();
  // All ranks have to give as many bytes.
  const RoutingSpec& routing = weights().spec().routing;
  sums_.routes.loads.resize(routing.layers * routing.experts);
  sums_ = groups_.join(sums_);
}

StepReport Trainer::report_of(const Sums& sums) const {
  const bool has_sampler = !is_supervised_learning(config_);
  StepReport report{.step = version_ + 1,
                    .trained_tokens = sums.computed,
                    .micro_batches = sums.micro_batches,
                    .loss = divisor_ > 0 ? mean(sums.loss, divisor_) : 0,
                    .grad_norm = sums.computed > 0 ? mean(std::sqrt(sums.squares), divisor_) : 0,
                    .entropy = mean(sums.entropy, sums.computed),
                    .kl = mean(sums.kl, config_.algorithm.kl_coef > 0 ? sums.computed : 0),
                    .clip_fraction = mean(sums.clipped, sums.computed),
                    .left_out_fraction = mean(sums.left_out, sums.computed),
                    .logprob_gap_mean = has_sampler ? mean(sums.gap, sums.computed) : NAN,
                    .logprob_gap_max = has_sampler ? sums.on_policy_gap : NAN,
                    .reduce_seconds = sums.reduce_seconds,
                    .reused_prompt_share = mean(static_cast<double>(sums.reused_tokens), sums.prompt_tokens),
                    .replayed_share = mean(static_cast<double>(sums.replayed_rows), sums.rows),
                    .teacher_kl = mean(sums.teacher_kl, sums.taught)};
  if (trains_policy())
    report.learning_rate = learning_rate(config_.trainer, report.step, last_step_, config_.critic.warmup_steps);
  if (divisor_ == 0) report.skipped = "every token was masked";
  return report;
}

StepReport Trainer::finish_step() {
  has_all_batches_ = false;
  const double started = steady_seconds();
  const Sums sums = std::exchange(sums_, {});
  if (is_held_out_)
    return {
        .step = version_, .trained_tokens = sums.computed, .loss = mean(sums.loss, sums.computed), .held_out = true};
  if (recordings_ != nullptr) recordings_->close(version_);
  StepReport report = report_of(sums);
  report.routing_mismatch = mean(static_cast<double>(sums.routes.differing), sums.routes.replayed);
  if (sums.computed > 0 && !sums.routes.loads.empty()) {
    report.expert_peak_load = sums.routes.peak_load(weights().spec().routing);
    report.idle_experts = sums.routes.idle_share();
  }
  if (!std::isfinite(report.grad_norm) || !std::isfinite(report.loss) || (critic_ && !critic_->is_sound())) {
    report.skipped = "the gradient was not finite";
    report.loss = report.grad_norm = 0;
    // The weights may be the cause, so this ends the run without a checkpoint.
    if (++not_finite_in_a_row_ == max_skipped_in_a_row) {
      throw Error("{} steps in a row made no update; in the last, {}. Check the reward and the learning rate",
                  max_skipped_in_a_row, report.skipped);
    }
  }
  if (report.skipped.empty()) {
    if (trains_policy()) policy_.update(report.learning_rate, report.grad_norm, divisor_);
    not_finite_in_a_row_ = 0;
  }
  if (sums.computed > 0) policy_.clear_gradients();
  if (critic_) critic_->finish_step(report);
  ++version_;
  gpu::synchronize(device_);
  report.skipped_steps = std::max<std::int64_t>(0, version_ - config_.critic.warmup_steps - policy_.updates());
  report.train_seconds = sums.seconds + steady_seconds() - started;
  report.peak_memory_mib = std::max(sums.peak_memory_mib, peak_memory_mib());
  return report;
}

}  // namespace troupe
