// This file has the coordinator's deadlines, what it does about a failure, and how it stops.

#include <algorithm>

#include <troupe/engine/schedule/coordinator.hpp>

namespace troupe {
namespace {

using Kind = Failed::Kind;

// A trainer that can still answer does so within one layer.
constexpr double halt_seconds = 120;
// A peer may notice a lost process before process 0 does. Its complaint waits this long, so that the cause comes first.
constexpr double consequence_seconds = 1;
// A trainer that is still blocked has said so again by then.
constexpr double blocked_seconds = 1;

}  // namespace

void Coordinator::tick(double now) {
  if (phase_ == Phase::ended) return;
  now_ = now;
  // A gap between ticks means that the whole process was suspended, which is nobody's stall.
  if (now - std::exchange(ticked_at_, now) > 8 * tick_seconds) {
    progress_at_ = halted_at_ = now;
    pipeline_.await_step(ledger_.position().step + 1, now);
    members_.restart_deadlines(now);
  }
  const char* activity = passes_.empty() ? "" : "held-out prompts";
  if (phase_ != Phase::running) activity = phase_ == Phase::loading ? "loading" : "saving";
  post_.to_monitor(Status{activity, tokens_sampled_, elapsed()});

  if (!halting_.empty() && now - halted_at_ > std::min(halt_seconds, config_.run.stall_seconds)) {
    act_on({trainer_role, *halting_.begin(), "it did not answer the order to stop, so its last steps are not saved"});
  }
  for (; !consequences_.empty() && consequences_.front().first <= now; consequences_.pop_front()) {
    if (phase_ != Phase::ended) act_on(consequences_.front().second);
  }
  for (const Failed& late : members_.overdue(now)) {
    if (phase_ == Phase::running) act_on(late);
  }
  try {
    if (phase_ != Phase::ended) watch_for_stall();
    if (phase_ != Phase::running) return;
    // Held-out prompts hold their workers at one version, so a step that waits behind them is not late.
    if (!passes_.empty()) pipeline_.await_step(ledger_.position().step + 1, now);
    reissued(pipeline_.reissue_overdue(now));
    ledger_.check_dropped();
  } catch (const Error& error) {
    note({"coordinator", 0, error.what()});
    if (phase_ == Phase::stopping) return finish();
    stop(/*with_checkpoint=*/true);
  }
}

void Coordinator::watch_for_stall() {
  const double quiet = now_ - progress_at_ - config_.run.stall_seconds;
  // The supervisor has the deadline for joining, and can name who is missing.
  if (quiet < 0 || (run_.supervised && !members_.has_all() && quiet < config_.cluster.join_seconds)) return;
  if (const auto silent = members_.overdue(now_, config_.run.stall_seconds / 2);
      phase_ == Phase::running && !silent.empty())
    return act_on(silent.front());
  // Groups that hang get further tries, as at their deadline, unless the last try has moved nothing at all.
  const bool has_moved = std::exchange(progress_at_, now_) != std::exchange(stalled_at_, now_);
  if (phase_ == Phase::running && has_moved) {
    if (const auto texts = pipeline_.reissue_awaited(); !texts.empty()) return reissued(texts);
  }

  throw Error("nothing moved for {} s while waiting for {}. If the run is only slow, raise run.stall_seconds",
              config_.run.stall_seconds, waiting_for());
}

std::string Coordinator::waiting_for() const {
  if (!started_) return "the weights to load";
  if (saving_) return "a checkpoint to be written";
  if (std::string group = pipeline_.waiting_for(); !group.empty()) return group;
  if (feed_.is_waiting()) return "the source's picks";
  if (members_.is_owed_by(RoleKind::listener)) return "a listener";
  return fmt::format("the trainer to finish step {}", ledger_.position().step + 1);
}

void Coordinator::reissued(const std::vector<std::string>& texts) {
  for (const std::string& text : texts) log("reissued", -1, text);
  pipeline_.dispatch(now_, ledger_.finished());
}

bool Coordinator::has_kind(const Failed& failed, RoleKind kind) const {
  const RoleSpec* role = roles_.find(failed.role);
  return role != nullptr && role->kind == kind;
}

bool Coordinator::is_replaced(const Failed& failed) const {
  const RoleSpec* role = roles_.find(failed.role);
  if (role == nullptr) return false;
  // The run does not depend on a process that has joined beyond those of the table.
  if (run_.supervised && failed.rank >= role->count) return true;
  return failed.may_pass() && restart_of(*role, run_.supervised) == Restart::alone;
}

void Coordinator::on(Blocked blocked) {
  blocked_at_[blocked.rank] = now_;
  const auto still =
      std::ranges::count_if(blocked_at_, [&](const auto& rank) { return now_ - rank.second < blocked_seconds; });
  // While any of them computes, for however long, the others are right to wait.
  if (still < config_.trainer.ranks || phase_ == Phase::stopping) return;
  act_on({trainer_role, blocked.rank,
          fmt::format("all trainers have waited for each other for {} s, so the network between them is cut. If it is "
                      "only slow, raise cluster.timeout_seconds",
                      config_.cluster.timeout_seconds),
          Kind::consequence});
}

void Coordinator::on(const Failed& failed) {
  if (failed.kind != Kind::consequence || phase_ == Phase::stopping) return act_on(failed);
  consequences_.emplace_back(now_ + consequence_seconds, failed);
}

void Coordinator::act_on(const Failed& failed) {
  if (is_replaced(failed)) {
    // A run that stops has no more use for it, and the next coordinator starts it afresh.
    if (phase_ == Phase::stopping || !members_.remove(failed)) return;
    pipeline_.remove_worker(failed.role, failed.rank);
    if (has_kind(failed, RoleKind::source)) feed_.recall();
    post_.to_owner(failed);
    return advance();
  }
  if (phase_ != Phase::stopping) {
    // Weights that a role has failed with may be the cause, and must not push out a good checkpoint.
    saves_at_stop_ = failed.kind != Kind::error || failed.keeps_weights ||
                     !(has_kind(failed, RoleKind::sampler) || has_kind(failed, RoleKind::follower) ||
                       has_kind(failed, RoleKind::trainer));
  }
  note(failed);
  if (phase_ == Phase::stopping) return wind_down();
  stop(saves_at_stop_);
}

void Coordinator::note(const Failed& failed) {
  post_.to_monitor(Event{"failed", failed.role, failed.rank, failed.host, failed.pid, 0, -1, failed.reason});
  const bool is_trainer = has_kind(failed, RoleKind::trainer);
  const bool writer_ended = failed.role == "checkpoint_writer" || failed.role == "tracker";
  if (outcome_.failure.reason.empty()) {
    outcome_.failure = failed;
    // The writer fails as a consequence when a trainer that it reads from is gone.
    outcome_.restarts = (is_trainer ? failed.may_pass() : writer_ended && failed.kind == Kind::consequence) &&
                        restart_of(roles_.at(trainer_role), run_.supervised) == Restart::together;
  }
  has_lost_trainer_ = has_lost_trainer_ || (is_trainer && !failed.keeps_weights) || failed.kind == Kind::consequence;
  // Each rank has some rows of the older versions.
  const bool is_needed = failed.rank < savers_ || config_.run.deterministic;
  const bool trainer_ended = is_trainer && is_needed && failed.kind != Kind::consequence && !failed.keeps_weights;
  if (!trainer_ended && !writer_ended) return;
  saves_at_stop_ = false;
  halting_.clear();
  // What the trainers have handed over may be with the writer already.
  if (saving_ && (writer_ended || !saving_->awaited_shares.empty())) saving_.reset();
}

void Coordinator::give_up(const Error& error) {
  note({"coordinator", 0, error.what(),
        dynamic_cast<const InputError*>(&error) != nullptr ? Kind::bad_input : Kind::error});
  stop(/*with_checkpoint=*/true);
}

void Coordinator::on(Halt /*halt*/) {
  if (phase_ != Phase::stopping) stop(/*with_checkpoint=*/true);
}

void Coordinator::stop(bool with_checkpoint) {
  phase_ = Phase::stopping;
  saves_at_stop_ = with_checkpoint && trainers_loading_;
  post_.to_owner(Stopping{});
  log("stopping", -1, saves_at_stop_ ? "stopping: saving the steps that are finished" : "stopping");
  halted_at_ = now_;
  for (std::int64_t rank = 0; rank < savers_ && saves_at_stop_; ++rank) {
    halting_.insert(rank);
    post_.to_trainer(rank, Halt{});
  }
  wind_down();
}

void Coordinator::on(Stopped stopped) {
  if (halting_.erase(stopped.rank) > 0) wind_down();
}

void Coordinator::wind_down() {
  if (saving_ || !halting_.empty()) return;
  if (std::exchange(saves_at_stop_, false) && ledger_.position().step > outcome_.step) return save({.in_place = true});
  finish();
}

void Coordinator::finish() {
  phase_ = Phase::ended;
  post_.to_owner(outcome_);
}

}  // namespace troupe
