#include <algorithm>
#include <cmath>
#include <cstring>

#include <ATen/ops/tensor.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/train/objective.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/pointwise/pointwise.hpp>
#include <troupe/models/adapters.hpp>

namespace troupe {
namespace {

double total(const at::Tensor& values) { return values.sum(at::kDouble).item<double>(); }

double mean(double sum, auto count) {
  return count > 0 ? sum / static_cast<double>(count) : std::numeric_limits<double>::quiet_NaN();
}

}  // namespace

Recompute recompute_of(const RunConfig::Trainer& settings) {
  const auto has = [&](std::string_view entry) { return lists(settings.activation_checkpointing, entry); };
  return {has("attention"), has("mlp"), has("norms"), has("layer")};
}

Trainer::Trainer(const ModelSpec& spec, const RunConfig& config, Start start, RankGroups groups, at::Device device,
                 LossFunction own_loss)
    : config_(config),
      algorithm_(config, {.loss = std::move(own_loss)}),
      mesh_(config.trainer, groups.rank),
      groups_(std::move(groups)),
      device_(device),
      policy_(spec, config, mesh_, groups_.replicas.get(), device),
      optimizer_(spec, config, mesh_.share(), start.updates, device),
      version_(start.step),
      last_step_(start.last_step) {
  require_kernels(config, spec.width, device);
  if (copies_reference(config)) {
    reference_spec_ = std::make_unique<ModelSpec>(frozen(spec));
    reference_ = std::make_unique<ShardedModel>(*reference_spec_, config, mesh_, groups_.replicas.get(), device,
                                                reference_prefix);
  }
  gpu::synchronize(device_);
}

std::vector<Weights*> Trainer::targets() {
  std::vector targets{&weights()};
  for (Weights& moment : optimizer_.moments()) targets.push_back(&moment);
  if (reference_) targets.push_back(&reference_->stored());
  return targets;
}

TensorSources Trainer::original(const std::string& dtype) {
  const Weights& holder = reference_ ? reference_->stored() : weights();
  TensorSources tensors = holder.sources(dtype, mesh_.share().trained_rows, Subset::frozen);
  for (TensorSource& tensor : tensors) tensor.name.erase(0, reference_ ? std::strlen(reference_prefix) : 0);
  return tensors;
}

void Trainer::onload() {
  policy_.onload();
  if (reference_) reference_->onload();
}

void Trainer::offload() {
  ensure(!has_work() && !has_all_batches_, "a trainer is offloaded between steps");
  gradients_.reset();
  policy_.offload();
  if (reference_) reference_->offload();
}

void Trainer::check_weights() {
  // The largest number of half precision. No working model comes near it, and a diverged one need not reach infinity.
  constexpr double max_rms = 65504;
  const Weights& stored = weights();
  for (std::size_t i = 0; i < stored.tensors().size(); ++i) {
    if (stored.spec().parameters[i].frozen) continue;
    double squares = 0;
    std::int64_t count = 0;
    for (at::Tensor values; (values = stored.fetch(i, count)).numel() > 0; count += values.numel())
      squares += sum_of_squares(values);
    if (squares <= max_rms * max_rms * static_cast<double>(count)) continue;
    throw Error("the weights have overflowed by step {}, and are not saved. Lower the learning rate", version_);
  }
}

void Trainer::make_gradients() {
  const ModelSpec& share = policy_.whole().spec();
  gradients_ = mesh_.shards_state() ? sharded_gradients(share, mesh_.replica, *groups_.replicas, device_)
                                    : bucketed_gradients(share, config_.trainer, groups_.replicas.get(), device_);
}

void Trainer::add(Batch batch) {
  ensure(batch.step == version_ + 1 && !has_all_batches_, "a trainer gets one step at a time");
  ensure(!is_offloaded(), "a trainer is resident for a step");
  if (!gradients_) make_gradients();
  divisor_ = algorithm_.divisor(batch.trainable_tokens, batch.trainable_samples);
  has_all_batches_ = batch.last;
  if (algorithm_.kl_in_reward > 0) {
    ensure(batch.last, "a KL term in the reward gets the whole step at once");
    penalties_ = std::make_unique<KlPenalties>(algorithm_, batch.groups);
  } else if (!mesh_.in_lockstep()) {
    std::ranges::move(batch.groups, std::back_inserter(pending_));
    return;
  }
  std::deque<MicroBatch> packed = pack(std::move(batch.groups), config_.trainer.micro_batch_tokens);
  ensure(!mesh_.in_lockstep() || std::ssize(packed) <= batch.passes, "the balancer has counted the passes");
  if (mesh_.shards_state()) packed.resize(batch.passes, idle_micro_batch());
  std::ranges::move(packed, std::back_inserter(packed_));
}

PassOptions Trainer::pass_over(ShardedModel& model, const LayerHook& between_layers) {
  return {.between_layers = between_layers,
          .enter =
              [this, &model](std::size_t stage, bool backward) {
                model.enter(stage, backward);
                if (backward) gradients_->enter(stage);
              },
          .leave =
              [this, &model](std::size_t stage, bool backward) {
                model.leave(stage);
                if (backward) gradients_->leave(stage, has_all_batches_ && !has_work());
              },
          .tp_group = groups_.tp_group.get()};
}

VocabularyHead Trainer::head() const {
  return {.temperature = config_.rollout.temperature, .use_tma = config_.kernels.use_tma.value_or(true)};
}

at::Tensor Trainer::reference_logprobs(const MicroBatch& batch, const LayerHook& between_layers) {
  ShardedModel& model = reference_ ? *reference_ : policy_;
  PassOptions options = pass_over(model, between_layers);
  options.with_adapters = false;
  return score_tokens(model.whole(), batch.forest, batch.targets, head(), options).logprob;
}

void Trainer::penalize(const LayerHook& between_layers) {
  if (penalties_->measured() == packed_.size()) {
    return std::exchange(penalties_, nullptr)->apply(packed_, groups_.replicas.get(), mesh_.replica.index);
  }
  const double started = steady_seconds();
  const MicroBatch& batch = packed_[penalties_->measured()];
  const at::Tensor reference = reference_logprobs(batch, between_layers).cpu();
  const at::Tensor estimates = kl_estimate(algorithm_.kl, at::tensor(batch.sampled_logprobs), reference);
  penalties_->add(batch, {estimates.const_data_ptr<float>(), batch.targets.tokens.size()});
  if (!batch.idle && mesh_.tp_rank.index == 0) sums_.kl += total(estimates);
  sums_.seconds += steady_seconds() - started;
}

void Trainer::run_micro_batch(const LayerHook& between_layers) {
  if (penalties_) return penalize(between_layers);
  const double started = steady_seconds();
  const MicroBatch batch =
      packed_.empty() ? take_micro_batch(pending_, config_.trainer.micro_batch_tokens) : std::move(packed_.front());
  if (!packed_.empty()) packed_.pop_front();
  if (batch.trained_tokens() == 0) return;
  const Objective objective(
      algorithm_, batch, algorithm_.kl_in_loss > 0 ? reference_logprobs(batch, between_layers) : at::Tensor(), device_);

  PassOptions options = pass_over(policy_, between_layers);
  options.gradients = &gradients_->whole();
  options.recompute = recompute_of(config_.trainer);
  VocabularyHead trained = head();
  trained.loss = [&](std::int64_t first, const TokenScores& rows) { return objective.terms(first, rows).loss.sum(); };
  trained.loss_needs_all_rows = algorithm_.needs_whole_sequences();
  const TokenScores scores = score_tokens(policy_.whole(), batch.forest, batch.targets, trained, options);
  gpu::synchronize(device_);
  sums_.seconds += steady_seconds() - started;
  // The tensor-parallel ranks of a replica have the same scores.
  if (batch.idle || mesh_.tp_rank.index > 0) return;

  const Objective::Terms terms = objective.terms(0, scores);
  const auto gap = scores.logprob.sub(objective.sampled_logprobs()).abs();
  const auto is_fresh = at::tensor(batch.oldest_versions).to(device_).eq(version_);
  if (const auto on_policy = gap.masked_select(is_fresh); on_policy.numel() > 0) {
    sums_.on_policy_gap = std::fmax(sums_.on_policy_gap, on_policy.max().item<double>());
  }
  sums_.gap += total(gap);
  if (terms.kl.defined()) sums_.kl += total(terms.kl);
  sums_.loss += total(terms.loss);
  sums_.clipped += total(terms.clipped);
  sums_.left_out += total(terms.left_out);
  sums_.entropy += total(scores.entropy);
  sums_.computed += batch.trained_tokens();
  sums_.prompt_tokens += batch.prompt_tokens;
  sums_.reused_tokens += batch.reused_tokens;
  ++sums_.micro_batches;
}

void Trainer::Sums::add(const Sums& other) {
  computed += other.computed;
  micro_batches += other.micro_batches;
  prompt_tokens += other.prompt_tokens;
  reused_tokens += other.reused_tokens;
  loss += other.loss;
  entropy += other.entropy;
  clipped += other.clipped;
  left_out += other.left_out;
  gap += other.gap;
  kl += other.kl;
  squares += other.squares;
  seconds = std::max(seconds, other.seconds);
  // The rank that came last has waited for nothing but the sum.
  reduce_seconds = std::min(reduce_seconds, other.reduce_seconds);
  peak_memory_mib = std::max(peak_memory_mib, other.peak_memory_mib);
  on_policy_gap = std::fmax(on_policy_gap, other.on_policy_gap);
}

double Trainer::own_squares() const {
  if (mesh_.replica.index > 0 && !mesh_.shards_state()) return 0;
  double squares = 0;
  for (std::size_t i = 0; i < gradients_->own().size(); ++i) {
    const at::Tensor& gradient = gradients_->own()[i];
    if (gradient.defined() && (mesh_.tp_rank.index == 0 || policy_.whole().spec().parameters[i].is_split())) {
      squares += sum_of_squares(gradient);
    }
  }
  return squares;
}

void Trainer::reduce() {
  ensure(has_all_batches_ && !has_work(), "a step ends after its last micro-batch");
  const double started = steady_seconds();
  gradients_->finish_sum();
  if (Collectives* tp_group = groups_.tp_group.get()) {
    Collectives::Ticket last = 0;
    for (std::size_t i = 0; i < gradients_->own().size(); ++i) {
      const at::Tensor& term = gradients_->own()[i];
      if (!term.defined() || policy_.whole().spec().parameters[i].is_split()) continue;
      last = tp_group->start_sum(values_of(term), std::make_shared<at::Tensor>(term));
    }
    tp_group->wait(last);
  }
  const double summed = steady_seconds();
  sums_.reduce_seconds = config_.trainer.ranks > 1 ? summed - started : 0;
  sums_.squares = own_squares();
  sums_.seconds += steady_seconds() - summed;
  sums_.peak_memory_mib = peak_memory_mib();
  // Each rank adds them in one order, so all come to the same decisions.
  for (Collectives* group : {groups_.tp_group.get(), groups_.replicas.get()}) {
    if (group == nullptr) continue;
    const std::vector<std::string> all = group->gather(wire::encode(sums_));
    sums_ = wire::decode<Sums>(all.front());
    for (const std::string& other : std::span(all).subspan(1)) sums_.add(wire::decode<Sums>(other));
  }
}

StepReport Trainer::finish_step() {
  has_all_batches_ = false;
  const double started = steady_seconds();
  const Sums sums = std::exchange(sums_, {});
  StepReport report{.step = ++version_,
                    .trained_tokens = sums.computed,
                    .micro_batches = sums.micro_batches,
                    .loss = divisor_ > 0 ? mean(sums.loss, divisor_) : 0,
                    .grad_norm = sums.computed > 0 ? mean(std::sqrt(sums.squares), divisor_) : 0,
                    .learning_rate = learning_rate(config_.trainer, version_, last_step_),
                    .entropy = mean(sums.entropy, sums.computed),
                    .kl = mean(sums.kl, config_.algorithm.kl_coef > 0 ? sums.computed : 0),
                    .clip_fraction = mean(sums.clipped, sums.computed),
                    .left_out_fraction = mean(sums.left_out, sums.computed),
                    .logprob_gap_mean = mean(sums.gap, sums.computed),
                    .logprob_gap_max = sums.on_policy_gap};
  report.reused_prompt_share = mean(static_cast<double>(sums.reused_tokens), sums.prompt_tokens);
  if (divisor_ == 0) report.skipped = "every token was masked";
  if (!std::isfinite(report.grad_norm) || !std::isfinite(report.loss)) {
    report.skipped = "the gradient was not finite";
    report.loss = report.grad_norm = 0;
    // The weights may be the cause, so this ends the run without a checkpoint.
    if (++not_finite_in_a_row_ == max_skipped_in_a_row) {
      throw Error("{} steps in a row made no update; in the last, {}. Check the reward and the learning rate",
                  max_skipped_in_a_row, report.skipped);
    }
  }
  if (report.skipped.empty()) {
    const double limit = config_.trainer.max_grad_norm;
    const double clip = limit > 0 ? std::min(1.0, limit / (report.grad_norm + 1e-6)) : 1;
    optimizer_.update(policy_.own(), gradients_->own(), report.learning_rate, clip / divisor_);
    policy_.changed();
    not_finite_in_a_row_ = 0;
  }
  for (const at::Tensor& gradient : gradients_->own()) {
    if (gradient.defined() && sums.computed > 0) gradient.zero_();
  }
  gpu::synchronize(device_);
  report.skipped_steps = version_ - optimizer_.updates();
  report.train_seconds = sums.seconds + steady_seconds() - started;
  report.reduce_seconds = sums.reduce_seconds;
  report.peak_memory_mib = std::max(sums.peak_memory_mib, peak_memory_mib());
  return report;
}

}  // namespace troupe
