// The coordinator's deadlines, what it does about a failure, and how it stops.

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
    ledger_.restart_deadlines(now);
  }
  const char* activity = ledger_.awaits_held_out() ? "held-out prompts" : "";
  if (phase_ != Phase::running) activity = phase_ == Phase::loading ? "loading" : "saving";
  post_.to_monitor(Status{activity, tokens_sampled_, elapsed()});

  if (!halting_.empty() && now - halted_at_ > std::min(halt_seconds, config_.run.stall_seconds)) {
    act_on({"trainer", *halting_.begin(), "it did not answer the order to stop, so its last steps are not saved"});
  }
  for (; !consequences_.empty() && consequences_.front().first <= now; consequences_.pop_front()) {
    if (phase_ != Phase::ended) act_on(consequences_.front().second);
  }
  try {
    if (phase_ != Phase::ended) watch_for_stall();
    if (phase_ == Phase::running) reissue(ledger_.reissue_overdue(now), "missed its deadline");
    if (phase_ == Phase::running) ledger_.check_filtered();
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
  // Groups that hang get further tries, as at their deadline, unless the last try has moved nothing at all.
  const bool has_moved = std::exchange(progress_at_, now_) != std::exchange(stalled_at_, now_);
  if (phase_ == Phase::running && has_moved) {
    if (auto reissues = ledger_.reissue_awaited(now_); !reissues.empty())
      return reissue(std::move(reissues), "has stalled");
  }
  std::string awaited = ledger_.waiting_for();
  if (saving_) awaited = "a checkpoint to be written";
  if (!started_) awaited = "the weights to load";
  throw Error("nothing moved for {} s while waiting for {}. If the run is only slow, raise run.stall_seconds",
              config_.run.stall_seconds, awaited);
}

void Coordinator::reissue(std::vector<Ledger::Reissue> reissues, std::string_view why) {
  for (auto& [old_worker, old_id, replacement] : reissues) {
    log("reissued", -1,
        fmt::format("row {} of step {} {} on rollout worker {}, and is issued again", replacement.task.row,
                    replacement.task.step, why, old_worker));
    post_.to_sampler(static_cast<std::int64_t>(old_worker), Cancel{old_id});
    post_.to_sampler(static_cast<std::int64_t>(replacement.worker), std::move(replacement.task));
  }
}

void Coordinator::on(Blocked blocked) {
  blocked_at_[blocked.rank] = now_;
  const auto still =
      std::ranges::count_if(blocked_at_, [&](const auto& rank) { return now_ - rank.second < blocked_seconds; });
  // While any of them computes, for however long, the others are right to wait.
  if (still < config_.trainer.ranks || phase_ == Phase::stopping) return;
  act_on({"trainer", blocked.rank,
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
  if (failed.role == "rollout" && run_.supervised && (failed.may_pass() || members_.is_extra(failed.rank))) {
    // A run that stops has no more use for it, and the next coordinator starts it afresh.
    if (phase_ == Phase::stopping || !members_.remove_sampler(failed.rank, failed.incarnation)) return;
    ledger_.remove_worker(failed.rank);
    post_.to_owner(failed);
    return advance();
  }
  if (phase_ != Phase::stopping) {
    // Weights that a role has failed with may be the cause, and must not push out a good checkpoint.
    saves_at_stop_ =
        failed.kind != Kind::error || failed.keeps_weights || (failed.role != "rollout" && failed.role != "trainer");
  }
  note(failed);
  if (phase_ == Phase::stopping) return wind_down();
  stop(saves_at_stop_);
}

void Coordinator::note(const Failed& failed) {
  post_.to_monitor(Event{"failed", failed.role, failed.rank, failed.host, failed.pid, 0, -1, failed.reason});
  if (outcome_.failure.reason.empty()) outcome_.failure = failed;
  has_lost_trainer_ =
      has_lost_trainer_ || (failed.role == "trainer" && !failed.keeps_weights) || failed.kind == Kind::consequence;
  // Each rank has some rows of the older versions.
  const bool is_needed = failed.rank < savers_ || config_.run.deterministic;
  const bool trainer_ended =
      failed.role == "trainer" && is_needed && failed.kind != Kind::consequence && !failed.keeps_weights;
  const bool writer_ended = failed.role == "checkpoint_writer" || failed.role == "tracker";
  if (!trainer_ended && !writer_ended) return;
  saves_at_stop_ = false;
  halting_.clear();
  // What the trainers have handed over may be with the writer already.
  if (saving_ && (writer_ended || !saving_->awaited_shares.empty())) saving_.reset();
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
