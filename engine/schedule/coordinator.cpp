#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/schedule/coordinator.hpp>

namespace troupe {
namespace {

using State = Membership::State;

std::vector<TaskResult> results_of(const Ledger::Step& step) {
  std::vector<TaskResult> results;
  for (const Group& group : step.trained) {
    TaskResult& result = results.emplace_back(TaskResult{group.task.index});
    for (const Trajectory& sample : group.samples) result.rewards.push_back(sample.reward);
  }
  for (const Filtered& group : step.dropped) results.push_back({group.index, -1, group.rewards, group.reason});
  std::ranges::sort(results, {}, &TaskResult::index);
  return results;
}

}  // namespace

Coordinator::Coordinator(Run run, Post& post, double now)
    : run_(std::move(run)),
      config_(run_.config),
      post_(post),
      roles_(config_),
      members_(roles_),
      ledger_(config_, run_.train.size(), run_.start.position, run_.start.older_versions, run_.own),
      feed_(config_, run_.train, run_.picks, run_.start),
      pipeline_(config_, roles_, std::bind_front(&Coordinator::send, this)),
      passes_(config_, run_.held_out, run_.validated, run_.has_reward),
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

void Coordinator::advance() {
  progress_at_ = now_;
  if (phase_ == Phase::stopping) return wind_down();
  if (!begin()) return;
  if (ledger_.finished()) validate(ledger_.position().step);
  try {
    // A group that is dropped makes room for another task, and one that needs no worker is back at once.
    for (admit(); collect();) admit();
  } catch (const InputError& error) {
    return give_up(error);
  }
  pipeline_.dispatch(now_, ledger_.finished());
  if (is_supervised_learning(config_) && !passes_.empty()) {
    // The trainers measure the held-out loss, and so keep their weights until they have.
    if (auto batch = passes_.next_batch()) hand_out(std::move(*batch));
  } else if (ledger_.finished()) {
    conclude();
  } else if (checkpoint()) {
    train();
  }
}

bool Coordinator::begin() {
  if (phase_ != Phase::loading) return true;
  // The trainers and the stages may still be loading then.
  if (!members_.has_all(RoleKind::trainer, State::joined) || !members_.has_all(RoleKind::sampler, State::ready) ||
      !members_.has_all(RoleKind::listener, State::ready))
    return false;
  phase_ = Phase::running;
  started_ = step_started_ = now_;
  pipeline_.await_step(ledger_.position().step + 1, now_);
  for (const std::int64_t version : run_.start.unscored_versions) validate(version);
  if (passes_.is_due(ledger_.position().step)) validate(ledger_.position().step);
  return true;
}

void Coordinator::admit() {
  for (Task& task : ledger_.admit()) feed_.ask(std::move(task));
  for (Group& group : feed_.take()) pipeline_.add(std::move(group));
  const RoleSpec* source = roles_.first(RoleKind::source);
  if (source == nullptr || ledger_.finished() || !members_.has_all(RoleKind::source, State::ready)) return;
  if (auto call = feed_.next_call(ledger_.next_index())) {
    members_.asked(source->name, 0, now_);
    post_.to_worker(source->name, 0, std::move(*call));
  }
}

bool Coordinator::collect() {
  std::vector<Group> groups = pipeline_.take_finished();
  for (Group& group : groups) {
    if (group.task.held_out) {
      passes_.add(std::move(group));
    } else {
      ledger_.scored(std::move(group));
    }
  }
  finish_passes();
  return !groups.empty();
}

bool Coordinator::checkpoint() {
  // The next step would change the weights that are to be saved, so it waits while the writer is still busy.
  if (save_due_ && saving_) return false;
  // A copy of what is offloaded would take the memory that offloading saves, so there the next step waits too.
  const bool in_place = !config_.trainer.offload.empty();
  if (save_due_) save({.in_place = in_place});
  return !in_place || !saving_;
}

void Coordinator::train() {
  // Each open pass keeps a version on offer, so training cannot run ahead of them without bound.
  if (passes_.versions().size() >= 2) return;
  if (config_.cluster.colocate && (pipeline_.size() > 0 || feed_.is_waiting())) return;
  std::optional<Batch> batch;
  try {
    batch = ledger_.next_batch();
  } catch (const Error& error) {
    return give_up(error);
  }
  if (!batch) return;
  // Only held-out prompts are sampled with the last version.
  const bool is_wanted =
      ledger_.is_last(batch->step) ? passes_.has_prompts() : batch->step % config_.sync.every_steps == 0;
  batch->publish = is_wanted && !is_supervised_learning(config_);
  hand_out(std::move(*batch));
}

void Coordinator::hand_out(Batch batch) {
  load_trainers();
  std::vector<Batch> shares = balancer_.divide(std::move(batch));
  for (std::int64_t rank = 0; rank < config_.trainer.ranks && !shares.empty(); ++rank) {
    const Mesh mesh(config_.trainer, rank);
    Batch& share = shares[mesh.batch.index];
    if (!share.last && share.passes == 0 && share.groups.empty()) continue;
    post_.to_trainer(rank, mesh.shares_batch() ? Batch(share) : std::move(share));
  }
}

void Coordinator::conclude() {
  if (!run_.evaluates) {
    load_trainers();
    // A trainer that is halted while it loads would never answer an order to save.
    if (saving_ || !members_.has_all(RoleKind::trainer, State::ready)) return;
    if (!std::exchange(final_ordered_, true)) return save({.in_place = true, .write_final = true});
  }
  if (!passes_.empty() || awaited_lines_ > 0 || members_.is_owed_by(RoleKind::listener)) return;
  outcome_.complete = true;
  finish();
}

void Coordinator::on(const Joined& joined) {
  if (phase_ == Phase::stopping || !members_.add(joined)) return;
  // It may be here before the word that its predecessor is lost.
  pipeline_.remove_worker(joined.role, joined.rank);
  const RoleKind kind = roles_.at(joined.role).kind;
  if (kind == RoleKind::source) feed_.recall();
  if (kind == RoleKind::sampler) {
    const std::int64_t in_use = ledger_.versions().for_step(ledger_.position().step + 1), newest = ledger_.published();
    post_.to_sampler(joined.rank, Published{config_.run.deterministic ? std::min(in_use, newest) : newest});
  }
  // In this process they wait for the first token: they have nothing to do before, and loading would hold it up.
  if (kind == RoleKind::trainer && has_processes(roles_.at(joined.role), run_.supervised)) load_trainers();
  advance();
}

void Coordinator::on(const Ready& ready) {
  if (phase_ == Phase::stopping || !members_.count(ready)) return;
  pipeline_.add_worker(ready.role, ready.rank);
  if (roles_.at(ready.role).kind == RoleKind::trainer && members_.has_all(RoleKind::trainer, State::ready)) {
    for (std::int64_t share = 0; share < savers_; ++share)
      post_.to_tracker({trainer_channel(share), run_.start.position.step + 1});
  }
  advance();
}

void Coordinator::on(Pulse pulse) {
  progress_at_ = now_;
  tokens_sampled_ += pulse.tokens_sampled;
  if (pulse.tokens_sampled > 0 && phase_ == Phase::running && !run_.evaluates) load_trainers();
}

void Coordinator::on(Group group) {
  if (phase_ != Phase::running) return;
  pipeline_.receive(std::move(group));
  advance();
}

void Coordinator::on(Picks picks) {
  if (phase_ != Phase::running) return;
  try {
    feed_.receive(std::move(picks));
  } catch (const InputError& error) {
    return give_up(error);
  }
  advance();
}

void Coordinator::on(const Answered& answer) {
  members_.answered(answer, now_);
  if (phase_ == Phase::running && ledger_.finished()) advance();
}

void Coordinator::on(const RunEvent& line) {
  --awaited_lines_;
  for (const RoleSpec& role : roles_) {
    if (role.kind != RoleKind::listener) continue;
    for (const std::int64_t rank : members_.ranks(role.name, State::ready)) {
      members_.asked(role.name, rank, now_);
      post_.to_worker(role.name, rank, line);
    }
  }
  if (phase_ == Phase::running) advance();
}

void Coordinator::on(StepReport report) {
  if (report.held_out) {
    passes_.measured(report);
    finish_passes();
    return advance();
  }
  if (report.step <= ledger_.position().step) return;
  const std::int64_t every = config_.checkpoint.every_steps;
  const bool validates = passes_.is_due(report.step);
  save_due_ = (every > 0 && report.step % every == 0) || (validates && config_.validation.keep_best);
  Ledger::Step step = ledger_.finish_step(report.published);
  if (run_.picks) feed_.finish(results_of(step), ledger_.next_index());
  pipeline_.await_step(report.step + 1, now_);
  if (validates && phase_ == Phase::running) validate(report.step);
  // With run.deterministic a sampler gets only the versions that its tasks name.
  if (report.published && !config_.run.deterministic && phase_ == Phase::running) {
    for (const std::int64_t rank : members_.ranks(sampler_role)) post_.to_sampler(rank, Published{report.step});
  }
  skipped_in_a_row_ = report.skipped.empty() ? 0 : skipped_in_a_row_ + 1;
  const std::string skipped = report.skipped;
  record(
      StepRecord{std::move(report), std::move(step.trained), now_ - step_started_, elapsed(), std::move(step.dropped)});
  step_started_ = now_;
  retain_versions();
  if (skipped_in_a_row_ == max_skipped_in_a_row && phase_ == Phase::running) {
    return give_up(
        Error("{} steps in a row made no update; in the last, {}. Check the reward, and whether algorithm.mask_cut_off "
              "leaves any sample",
              max_skipped_in_a_row, skipped));
  }
  advance();
}

void Coordinator::on(const Save& save) {
  if (!saving_ || save.id != saving_->order.id || saving_->awaited_shares.erase(save.share) == 0) return;
  if (!saving_->awaited_shares.empty()) return;
  Save whole = save;
  whole.state.source = std::exchange(saving_->order.state.source, {});
  post_.to_writer(std::move(whole));
}

void Coordinator::on(Saved saved) {
  if (!saving_ || saved.id != saving_->order.id) return;
  outcome_.step = saving_->order.state.position.step;
  saving_.reset();
  retain_versions();
  advance();
}

void Coordinator::validate(std::int64_t version) {
  for (Group& group : passes_.begin(version)) pipeline_.add(std::move(group));
}

void Coordinator::finish_passes() {
  // A late group of the first pass can complete two passes at once.
  while (auto pass = passes_.finish()) {
    record(std::move(*pass));
    retain_versions();
  }
}

void Coordinator::send(const std::string& role, std::int64_t rank, Pipeline::Order order) {
  if (auto* task = std::get_if<Task>(&order)) return post_.to_sampler(rank, std::move(*task));
  if (const auto* cancel = std::get_if<Cancel>(&order)) return post_.to_sampler(rank, *cancel);
  members_.asked(role, rank, now_);
  post_.to_worker(role, rank, std::move(std::get<Group>(order)));
}

void Coordinator::record(std::variant<Event, StepRecord, HeldOutRecord, Status> content) {
  if (roles_.first(RoleKind::listener) != nullptr) ++awaited_lines_;
  post_.to_monitor(std::move(content));
}

void Coordinator::load_trainers() {
  if (trainers_loading_ || !members_.has_all(RoleKind::trainer, State::joined)) return;
  trainers_loading_ = true;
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
  if (!has_lost_trainer_) order.state.unscored_versions = passes_.versions();
  std::erase(order.state.unscored_versions, position.step);
  if (config_.validation.keep_best) {
    order.spared = passes_.versions();
    std::ranges::copy(run_.earlier_bests, std::back_inserter(order.spared));
    order.spared.push_back(passes_.best_version());
  }
  save_due_ = false;
  saving_ = {order};
  // The trainers have no use for it.
  saving_->order.state.source = feed_.state();
  for (order.share = 0; order.share < savers_; ++order.share) {
    saving_->awaited_shares.insert(order.share);
    post_.to_trainer(order.share, order);
  }
}

void Coordinator::retain_versions() {
  Retain retain{Channel::sampler, ledger_.published(), passes_.versions()};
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
