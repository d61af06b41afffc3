#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/schedule/coordinator.hpp>

namespace troupe {

Coordinator::Coordinator(Run run, Post& post, double now)
    : run_(std::move(run)),
      config_(run_.config),
      post_(post),
      members_(config_),
      ledger_(config_, run_.train, run_.start.position, run_.start.older_versions, run_.own),
      balancer_(config_, run_.own),
      savers_(Mesh(config_.trainer, 0).shares()),
      now_(now),
      ticked_at_(now),
      progress_at_(now),
      outcome_{.step = run_.start.position.step} {}

void Coordinator::handle(Message message, double now) {
  now_ = now;
  if (phase_ != Phase::ended) std::visit([this](auto& content) { on(std::move(content)); }, message);
}

void Coordinator::on(const Joined& joined) {
  if (phase_ == Phase::stopping || !members_.add(joined)) return;
  if (joined.role == "rollout") {
    // It may be here before the word that its predecessor is lost.
    ledger_.remove_worker(joined.rank);
    const std::int64_t in_use = ledger_.versions().for_step(ledger_.position().step + 1), newest = ledger_.published();
    post_.to_sampler(joined.rank, Published{config_.run.deterministic ? std::min(in_use, newest) : newest});
  }
  // In one process they wait for the first token: they have nothing to do before, and loading would hold it up.
  if (run_.supervised) load_trainers();
  advance();
}

void Coordinator::on(const Ready& ready) {
  if (phase_ == Phase::stopping || !members_.count(ready)) return;
  if (ready.role == "rollout") {
    ledger_.add_worker(ready.rank);
  } else if (members_.all_trainers_loaded()) {
    for (std::int64_t share = 0; share < savers_; ++share) {
      post_.to_tracker({trainer_channel(share), run_.start.position.step + 1});
    }
  }
  advance();
}

void Coordinator::on(Pulse pulse) {
  progress_at_ = now_;
  tokens_sampled_ += pulse.tokens_sampled;
  if (pulse.tokens_sampled > 0 && phase_ == Phase::running) load_trainers();
}

void Coordinator::on(Group group) {
  if (phase_ != Phase::running) return;
  ledger_.scored(std::move(group));
  // A late group of the first pass can complete two passes at once.
  while (auto groups = ledger_.finish_held_out()) {
    if (const HeldOutScore score(*groups, {}); is_representative(score.scored(), score.samples())) {
      run_.best.consider(groups->front().task.step, score.reward_mean());
    }
    post_.to_monitor(HeldOutRecord{std::move(*groups)});
    retain_versions();
  }
  advance();
}

void Coordinator::on(StepReport report) {
  if (report.step <= ledger_.position().step) return;
  const std::int64_t every = config_.checkpoint.every_steps;
  const bool validates = is_due_for_validation(report.step);
  save_due_ = (every > 0 && report.step % every == 0) || (validates && config_.validation.keep_best);
  auto filtered = ledger_.filtered();
  auto groups = ledger_.finish_step(report.published, now_);
  if (validates && phase_ == Phase::running) validate(report.step);
  // With run.deterministic a sampler gets only the versions that its tasks name.
  if (report.published && !config_.run.deterministic && phase_ == Phase::running) {
    for (const std::int64_t rank : members_.samplers()) post_.to_sampler(rank, Published{report.step});
  }
  skipped_in_a_row_ = report.skipped.empty() ? 0 : skipped_in_a_row_ + 1;
  const std::string skipped = report.skipped;
  post_.to_monitor(
      StepRecord{std::move(report), std::move(groups), now_ - step_started_, elapsed(), std::move(filtered)});
  step_started_ = now_;
  retain_versions();
  if (skipped_in_a_row_ == max_skipped_in_a_row && phase_ == Phase::running) {
    note({"coordinator", 0,
          fmt::format("{} steps in a row made no update; in the last, {}. Check the reward, and whether "
                      "algorithm.mask_cut_off leaves any sample",
                      max_skipped_in_a_row, skipped)});
    return stop(/*with_checkpoint=*/true);
  }
  advance();
}

void Coordinator::on(const Save& save) {
  if (!saving_ || save.id != saving_->order.id || saving_->awaited_shares.erase(save.share) == 0) return;
  if (saving_->awaited_shares.empty()) post_.to_writer(save);
}

void Coordinator::on(Saved saved) {
  if (!saving_ || saved.id != saving_->order.id) return;
  outcome_.step = saving_->order.state.position.step;
  saving_.reset();
  retain_versions();
  advance();
}

void Coordinator::advance() {
  progress_at_ = now_;
  if (phase_ == Phase::stopping) return wind_down();
  if (phase_ == Phase::loading) {
    if (!members_.can_begin()) return;
    phase_ = Phase::running;
    started_ = step_started_ = now_;
    for (const std::int64_t version : run_.start.unscored_versions) validate(version);
    if (is_due_for_validation(ledger_.position().step)) validate(ledger_.position().step);
  }
  if (ledger_.finished()) validate(ledger_.position().step);
  try {
    for (auto& [worker, task] : ledger_.admit(now_)) {
      post_.to_sampler(static_cast<std::int64_t>(worker), std::move(task));
    }
  } catch (const InputError& error) {
    note({"coordinator", 0, error.what(), Failed::Kind::bad_input});
    return stop(/*with_checkpoint=*/true);
  }
  if (ledger_.finished()) return conclude();
  // The next step would change the weights that are to be saved, so it waits while the writer is still busy.
  if (save_due_ && saving_) return;
  // A copy of what is offloaded would take the memory that offloading saves, so there the next step waits too.
  const bool in_place = !config_.trainer.offload.empty();
  if (save_due_) save({.in_place = in_place});
  // Each open pass keeps a version on offer, so training cannot run ahead of them without bound.
  if ((!in_place || !saving_) && ledger_.held_out_versions().size() < 2) train();
}

void Coordinator::train() {
  std::optional<Batch> batch;
  try {
    batch = ledger_.next_batch();
  } catch (const Error& error) {
    note({"coordinator", 0, error.what()});
    return stop(/*with_checkpoint=*/true);
  }
  if (!batch) return;
  load_trainers();
  // Only held-out prompts are sampled with the last version.
  batch->publish =
      ledger_.is_last(batch->step) ? run_.held_out.size() > 0 : batch->step % config_.sync.every_steps == 0;
  std::vector<Batch> shares = balancer_.divide(std::move(*batch));
  for (std::int64_t rank = 0; rank < config_.trainer.ranks && !shares.empty(); ++rank) {
    Batch& share = shares[Mesh(config_.trainer, rank).replica.index];
    if (!share.last && share.passes == 0 && share.groups.empty()) continue;
    const bool shared = config_.trainer.tensor_parallel > 1;
    post_.to_trainer(rank, shared ? Batch(share) : std::move(share));
  }
}

void Coordinator::conclude() {
  if (!run_.evaluates) {
    load_trainers();
    // A trainer that is halted while it loads would never answer an order to save.
    if (saving_ || !members_.all_trainers_loaded()) return;
    if (!std::exchange(final_ordered_, true)) return save({.in_place = true, .write_final = true});
  }
  if (ledger_.awaits_held_out()) return;
  outcome_.complete = true;
  finish();
}

void Coordinator::validate(std::int64_t version) {
  if (version <= run_.validated_step) return;
  run_.validated_step = version;
  ledger_.admit_held_out(run_.held_out, version);
}

bool Coordinator::is_due_for_validation(std::int64_t version) const {
  return run_.held_out.size() > 0 && is_validated(config_, version);
}

void Coordinator::load_trainers() {
  if (run_.evaluates || !members_.has_all_trainers() || std::exchange(trainers_loading_, true)) return;
  for (std::int64_t rank = 0; rank < config_.trainer.ranks; ++rank) post_.to_trainer(rank, Load{});
}

void Coordinator::save(Save order) {
  const Position& position = ledger_.position();
  order.id = next_save_++;
  order.state = {.position = position,
                 .elapsed_seconds = elapsed(),
                 .data_checksum = run_.start.data_checksum,
                 .older_versions = ledger_.versions().older_than(position.step)};
  // Each trainer has some rows of those, so with one gone they would cost the whole checkpoint.
  if (!has_lost_trainer_) order.state.unscored_versions = ledger_.held_out_versions();
  std::erase(order.state.unscored_versions, position.step);
  if (config_.validation.keep_best) {
    order.spared = ledger_.held_out_versions();
    std::ranges::copy(run_.earlier_bests, std::back_inserter(order.spared));
    order.spared.push_back(run_.best.step);
  }
  save_due_ = false;
  saving_ = {order};
  for (order.share = 0; order.share < savers_; ++order.share) {
    saving_->awaited_shares.insert(order.share);
    post_.to_trainer(order.share, order);
  }
}

void Coordinator::retain_versions() {
  Retain retain{Channel::sampler, ledger_.published(), ledger_.held_out_versions()};
  if (config_.run.deterministic) {
    retain.from = std::min(retain.from, ledger_.versions().for_step(ledger_.position().step + 1));
  }
  if (saving_) std::ranges::copy(saving_->order.state.stored_versions(), std::back_inserter(retain.also));
  post_.to_tracker(std::move(retain));
}

double Coordinator::elapsed() const { return run_.start.elapsed_seconds + now_ - started_.value_or(now_); }

void Coordinator::log(std::string name, std::int64_t version, std::string detail) {
  post_.to_monitor(
      Event{.name = std::move(name), .role = "coordinator", .version = version, .detail = std::move(detail)});
}

}  // namespace troupe
