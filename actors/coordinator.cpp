// Consumes: scored groups, step reports, and every role's pulses and failures.
// Produces: the other roles; requests within the staleness bound; batches; orders to save; the run's outcome.
// Waits for: all of them, for at most run.stall_seconds without a sign of progress.
// States: running, stopping.

#include <algorithm>

#include <troupe/actors/role.hpp>
#include <troupe/engine/run/run_log.hpp>
#include <troupe/engine/schedule/ledger.hpp>

namespace troupe {
namespace {

constexpr double tick_seconds = 0.25;
// A trainer that can still answer does so within one layer.
constexpr double halt_seconds = 120;

class CoordinatorRole : public Role<CoordinatorActor> {
 public:
  static constexpr const char* name = "coordinator";

  CoordinatorRole(Role role, caf::actor owner, TensorSources tensors)
      : Role(std::move(role)),
        owner_(std::move(owner)),
        ledger_(plan().config, plan().train, plan().start.position),
        saved_step_(plan().start.position.step) {
    const std::vector<Json> validations = read_validations(plan().config.run.dir);
    if (!validations.empty() && validations.back().at("checksum") == plan().held_out_checksum) {
      validated_step_ = validations.back().at("step");
    }
    caf::actor_system& system = self_->system();
    cast_.coordinator = self_;
    cast_.monitor = watch(spawn_monitor(system, cast_));
    event("start", saved_step_);
    engine_ = watch(spawn_checkpoint_engine(system, cast_, watch(spawn_loader(system, cast_, std::move(tensors)))));
    const RewardActor reward = watch(spawn_reward(system, cast_));
    for (std::int64_t rank = 0; rank < plan().config.rollout.workers; ++rank) {
      rollouts_.push_back(watch(spawn_rollout(system, cast_, rank, engine_, reward)));
    }
  }

  CoordinatorRole(const CoordinatorRole&) = delete;
  CoordinatorRole& operator=(const CoordinatorRole&) = delete;
  ~CoordinatorRole() {
    process().halting.request_stop();
    for (const caf::actor& role : roles_) caf::anon_send_exit(role, caf::exit_reason::user_shutdown);
  }

  Behavior start() {
    // A role that fails says why before it ends, so this hears only of one that could not.
    self_->set_down_handler([this](const caf::down_msg& down) {
      if (down.reason && outcome_.failure.reason.empty()) {
        self_->send(self_, Failed{"an actor", 0, self_->system().render(down.reason)});
      }
    });
    self_->send(self_, Work{});
    return running();
  }

 private:
  template <class Actor>
  Actor watch(Actor role) {
    self_->monitor(role);
    roles_.push_back(caf::actor_cast<caf::actor>(role));
    return role;
  }

  /// Started after the first token: it has nothing to do before, and loading it would hold that token up.
  const TrainerActor& trainer() {
    if (!trainer_) {
      const WriterActor writer = watch(spawn_checkpoint_writer(self_->system(), cast_));
      trainer_ = watch(spawn_trainer(self_->system(), cast_, engine_, writer));
    }
    return trainer_;
  }

  Behavior running() {
    return {
        [this](Ready) {
          if (++ready_ < rollouts_.size()) return;
          step_started_ = started_ = steady_seconds();
          if (plan().config.validation.at_start && ledger_.position().step == 0) validate();
          advance();
        },
        [this](Pulse pulse) {
          on_pulse(pulse);
          if (pulse.tokens_sampled > 0) trainer();
        },
        [this](Group& group) {
          ledger_.scored(std::move(group));
          // A late group of the first pass can complete two passes at once.
          while (auto groups = ledger_.finish_held_out()) self_->send(cast_.monitor, HeldOutRecord{std::move(*groups)});
          advance();
        },
        [this](StepReport& report) {
          const std::int64_t every = plan().config.checkpoint.every_steps;
          save_due_ = every > 0 && report.step % every == 0;
          record(std::move(report));
          advance();
        },
        [this](Saved saved) {
          on_saved(saved);
          advance();
        },
        // Weights that another role has failed with may be the cause, and must not push out a good checkpoint.
        [this](const Failed& failed) { fail(failed, /*save=*/failed.role == "reward"); },
        [this](Halt) { stop(/*save=*/true); },
        [this](Work) {
          try {
            tick(ready_ < rollouts_.size() ? "loading" : ledger_.awaits_held_out() ? "held-out prompts" : "");
            reissue_overdue();
          } catch (const Error& error) {
            fail({name, 0, error.what()}, /*save=*/true);
          }
        },
    };
  }

  /// Waits for the last checkpoint.
  Behavior stopping() {
    return {
        [](Ready) {},
        [this](Pulse pulse) { on_pulse(pulse); },
        [](const Group&) {},
        [this](StepReport& report) { record(std::move(report)); },
        [this](Saved saved) {
          on_saved(saved);
          wind_down();
        },
        [this](const Failed& failed) {
          note(failed);
          if (failed.role == "checkpoint_writer" || failed.role == "trainer") finish();
        },
        [](Halt) {},
        [this](Work) {
          try {
            tick("saving");
          } catch (const Error& error) {
            note({name, 0, error.what()});
            finish();
          }
        },
    };
  }

  /// Does whatever has become possible.
  void advance() {
    progress_at_ = steady_seconds();
    if (ledger_.finished()) return conclude();
    assign(ledger_.admit(progress_at_));
    // The next step would change the weights that are to be saved, so it waits while the writer is still busy.
    if (save_due_ && saving_) return;
    if (save_due_) save({});
    if (auto batch = ledger_.next_batch()) self_->send(trainer(), std::move(*batch));
  }

  void conclude() {
    validate();
    if (saving_) return;
    if (!std::exchange(final_ordered_, true)) return save({.last = true, .write_final = true});
    if (ledger_.awaits_held_out()) return;
    outcome_.complete = true;
    finish();
  }

  void validate() {
    if (std::exchange(validated_step_, ledger_.position().step) == ledger_.position().step) return;
    assign(ledger_.admit_held_out(plan().held_out, steady_seconds()));
  }

  void assign(std::vector<Ledger::Assignment> assignments) {
    for (auto& [worker, request] : assignments) self_->send(rollouts_[worker], std::move(request));
  }

  void reissue_overdue() {
    for (auto& [old_worker, old_id, replacement] : ledger_.reissue_overdue(steady_seconds())) {
      event("reissued", -1,
            fmt::format("row {} of step {} missed its deadline on rollout worker {}, and is issued again",
                        replacement.request.row, replacement.request.step, old_worker));
      self_->send(rollouts_[old_worker], Cancel{old_id});
      assign({std::move(replacement)});
    }
  }

  void record(StepReport report) {
    const double now = steady_seconds();
    auto groups = ledger_.finish_step(report.published, now);
    self_->send(cast_.monitor, StepRecord{std::move(report), std::move(groups), now - step_started_, elapsed()});
    step_started_ = now;
  }

  void save(Save order) {
    order.state = {.position = ledger_.position(), .elapsed_seconds = elapsed(), .data_checksum = plan().data_checksum};
    save_due_ = false;
    saving_ = true;
    self_->send(trainer(), order);
  }

  void on_saved(Saved saved) {
    saving_ = false;
    saved_step_ = saved.step;
  }

  void on_pulse(Pulse pulse) {
    progress_at_ = steady_seconds();
    tokens_sampled_ += pulse.tokens_sampled;
  }

  double elapsed() const { return plan().start.elapsed_seconds + (started_ > 0 ? steady_seconds() - started_ : 0); }

  /// Throws if the run has stalled.
  void tick(const char* activity) {
    const double now = steady_seconds();
    self_->delayed_send(self_, timespan_of(tick_seconds), Work{});
    self_->send(cast_.monitor, Status{activity, tokens_sampled_, elapsed()});
    // A gap between ticks means that the whole process was suspended, which is nobody's stall.
    if (now - std::exchange(ticked_at_, now) > 8 * tick_seconds) progress_at_ = now;
    if (now - progress_at_ < plan().config.run.stall_seconds) return;
    progress_at_ = now;
    std::string awaited = ledger_.waiting_for();
    if (saving_) awaited = "a checkpoint to be written";
    if (ready_ < rollouts_.size()) awaited = "the weights to load";
    throw Error("nothing moved for {} s while waiting for {}. If the run is only slow, raise run.stall_seconds",
                plan().config.run.stall_seconds, awaited);
  }

  /// The first cause is the one that the run ends with.
  void note(const Failed& failed) {
    Event record = make_event("failed", -1, failed.reason);
    record.role = failed.role;
    record.rank = failed.rank;
    self_->send(cast_.monitor, std::move(record));
    if (outcome_.failure.reason.empty()) outcome_.failure = failed;
  }

  void fail(const Failed& failed, bool save) {
    note(failed);
    if (failed.role == "checkpoint_writer" || failed.role == "trainer") return finish();
    stop(save);
  }

  void stop(bool save) {
    process().halting.request_stop();
    event("stopping", -1, save ? "stopping: saving the steps that are finished" : "stopping");
    self_->become(stopping());
    save_due_ = false;
    if (!save || !trainer_) return wind_down();
    self_->request(trainer_, timespan_of(std::min(halt_seconds, plan().config.run.stall_seconds)), Halt{})
        .then(
            [this](Done) {
              save_due_ = true;
              wind_down();
            },
            [this](const caf::error&) {
              note({"trainer", 0, "it did not stop in time, so its last steps are not saved"});
              finish();
            });
    awaits_halt_ = true;
  }

  void wind_down() {
    if (saving_ || (awaits_halt_ && !save_due_)) return;
    awaits_halt_ = false;
    if (save_due_ && ledger_.position().step > saved_step_) return save({.last = true});
    finish();
  }

  void finish() {
    outcome_.step = saved_step_;
    event("end", saved_step_);
    const auto report = [this] {
      self_->anon_send(owner_, outcome_);
      self_->quit();
    };
    // No other message is handled until the answer has come.
    self_->request(cast_.monitor, timespan_of(halt_seconds), Flush{})
        .await([report](Done) { report(); },
               [this, report](const caf::error& error) {
                 if (outcome_.failure.reason.empty()) {
                   outcome_.failure = {"monitor", 0, "the logs could not be written: " + self_->system().render(error)};
                 }
                 report();
               });
  }

  caf::actor owner_;
  std::vector<caf::actor> roles_;
  std::vector<RolloutActor> rollouts_;
  EngineActor engine_;
  TrainerActor trainer_;

  Ledger ledger_;
  std::size_t ready_ = 0;
  std::int64_t saved_step_, validated_step_ = -1, tokens_sampled_ = 0;
  bool save_due_ = false, saving_ = false, final_ordered_ = false, awaits_halt_ = false;
  double started_ = 0, step_started_ = 0, ticked_at_ = 0, progress_at_ = 0;
  Outcome outcome_;
};

}  // namespace

CoordinatorActor spawn_coordinator(caf::actor_system& system, std::shared_ptr<Process> process, caf::actor owner,
                                   TensorSources tensors) {
  return spawn_role<CoordinatorRole>(system, {std::move(process)}, 0, std::move(owner), std::move(tensors));
}

}  // namespace troupe
