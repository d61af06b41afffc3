// Consumes: trainers and rollout workers as they join; scored groups, step reports, and every role's pulses and
// failures.
// Produces: the other roles of process 0; requests within the staleness bound; batches; orders to save; the outcome.
// Waits for: all of them, for at most run.stall_seconds without a sign of progress.
// States: running, stopping.

#include <algorithm>

#include <troupe/actors/crew.hpp>
#include <troupe/actors/role.hpp>
#include <troupe/engine/run/run_log.hpp>
#include <troupe/engine/schedule/dealer.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/train/mesh.hpp>

namespace troupe {
namespace {

using Kind = Failed::Kind;

constexpr double tick_seconds = 0.25;
// A trainer that can still answer does so within one layer.
constexpr double halt_seconds = 120;
// A peer may notice a lost process before process 0 does. Its complaint waits this long, so that the cause comes first.
constexpr double consequence_seconds = 1;

class CoordinatorRole : public Role<CoordinatorActor> {
 public:
  CoordinatorRole(Role role, Head head, caf::actor owner)
      : Role(std::move(role)),
        plan_(std::move(head.plan)),
        owner_(std::move(owner)),
        crew_(config()),
        ledger_(config(), plan_->train, plan_->start.position),
        dealer_(config()),
        savers_(Mesh(config().trainer, 0).shares()),
        saved_step_(plan_->start.position.step) {
    const std::vector<Json> validations = read_validations(config().run.dir);
    if (!validations.empty() && validations.back().at("checksum") == plan_->held_out_checksum) {
      validated_step_ = validations.back().at("step");
    }
    caf::actor_system& system = self_->system();
    cast_.coordinator = self_;
    cast_.monitor = own(spawn_monitor(system, cast_, plan_, head.show_progress));
    event("start", saved_step_);
    cast_.tracker = own(spawn_tracker(system, cast_));
    cast_.rendezvous = own(spawn_rendezvous(system, cast_));
    cast_.reward = own(spawn_reward(system, cast_, plan_->reward));
    own(spawn_loader(system, cast_, head.tensors));
    const Engine writers = spawn_checkpoint_engine(system, cast_, "checkpoint_writer", 0);
    own(writers.actor);
    writer_ = own(spawn_checkpoint_writer(system, cast_, writers, head.tensors.original));
    self_->anon_send(owner_, cast_.handles());
  }

  CoordinatorRole(const CoordinatorRole&) = delete;
  CoordinatorRole& operator=(const CoordinatorRole&) = delete;
  ~CoordinatorRole() {
    for (const caf::actor& role : roles_) caf::anon_send_exit(role, caf::exit_reason::user_shutdown);
  }

  Behavior start() {
    self_->send(self_, Work{});
    return running();
  }

 private:
  /// Where the checkpoint that was ordered last is.
  enum class Saving : std::uint8_t { nowhere, with_trainer, with_writer };
  /// What a stopping run still has to do about its last checkpoint.
  enum class Ending : std::uint8_t { halt_trainer, save, nothing };

  template <class Actor>
  Actor own(Actor role) {
    roles_.push_back(caf::actor_cast<caf::actor>(role));
    return role;
  }

  Behavior running() {
    return {
        [this](const Joined& joined) { on_joined(joined); },
        [this](const Ready& ready) { on_ready(ready); },
        [this](Pulse pulse) {
          on_pulse(pulse);
          if (pulse.tokens_sampled > 0) load_trainers();
        },
        [this](Group& group) {
          ledger_.scored(std::move(group));
          // A late group of the first pass can complete two passes at once.
          while (auto groups = ledger_.finish_held_out()) self_->send(cast_.monitor, HeldOutRecord{std::move(*groups)});
          advance();
        },
        [this](StepReport& report) {
          const std::int64_t every = config().checkpoint.every_steps;
          save_due_ = every > 0 && report.step % every == 0;
          record(std::move(report));
          advance();
        },
        [this](const Save& save) { pass_to_writer(save); },
        [this](Saved saved) {
          on_saved(saved);
          advance();
        },
        [this](const Failed& failed) { on_failed(failed); },
        [this](Halt halt) {
          outcome_.signal = halt.signal;
          stop(/*save=*/true);
        },
        [this](Work) {
          try {
            tick(!has_begun() ? "loading" : ledger_.awaits_held_out() ? "held-out prompts" : "");
            reissue_overdue();
          } catch (const Error& error) {
            note({"coordinator", 0, error.what()});
            stop(/*save=*/true);
          }
        },
    };
  }

  /// Waits for the last checkpoint.
  Behavior stopping() {
    return {
        [](const Joined&) {},
        [](const Ready&) {},
        [this](Pulse pulse) { on_pulse(pulse); },
        [](const Group&) {},
        [this](StepReport& report) { record(std::move(report)); },
        [this](const Save& save) { pass_to_writer(save); },
        [this](Saved saved) {
          on_saved(saved);
          wind_down();
        },
        [this](const Failed& failed) {
          if (crew_.is_extra(failed.role, failed.rank)) return;
          note(failed);
          wind_down();
        },
        [](Halt) {},
        [this](Work) {
          try {
            tick("saving");
          } catch (const Error& error) {
            note({"coordinator", 0, error.what()});
            finish();
          }
        },
    };
  }

  bool has_begun() const { return started_ > 0; }

  void on_joined(const Joined& joined) {
    crew_.add(joined, sender<caf::actor>());
    // In one process they wait for the first token: they have nothing to do before, and loading would hold it up.
    if (!process().server().empty()) load_trainers();
    begin_if_all_are_there();
  }

  void on_ready(const Ready& ready) {
    if (crew_.is_extra(ready.role, ready.rank)) {
      if (crew_.has_rollout(ready.rank)) ledger_.add_worker(ready.rank);
      return;
    }
    crew_.count(ready);
    if (ready.role == "trainer" && crew_.all_trainers_loaded()) {
      for (std::int64_t share = 0; share < savers_; ++share) {
        self_->send(cast_.tracker, Withdraw{trainer_channel(share), plan_->start.position.step});
      }
    }
    begin_if_all_are_there();
  }

  void load_trainers() {
    if (!crew_.has_all_trainers() || std::exchange(trainers_loading_, true)) return;
    for (const auto& [index, trainer] : crew_.trainers()) self_->send(trainer, Load{});
  }

  void begin_if_all_are_there() {
    if (has_begun() || !crew_.can_begin()) return;
    step_started_ = started_ = steady_seconds();
    if (config().validation.at_start && ledger_.position().step == 0) validate();
    advance();
  }

  /// Does whatever has become possible.
  void advance() {
    progress_at_ = steady_seconds();
    if (ledger_.finished()) return conclude();
    assign(ledger_.admit(progress_at_));
    // The next step would change the weights that are to be saved, so it waits while the writer is still busy.
    if (save_due_ && saving_ != Saving::nowhere) return;
    // A copy of what is offloaded would take the memory that offloading saves, so there the next step waits too.
    const bool in_place = !config().trainer.offload.empty();
    if (save_due_) save({.in_place = in_place});
    if (in_place && saving_ != Saving::nowhere) return;
    auto batch = ledger_.next_batch();
    if (!batch) return;
    load_trainers();
    const std::vector<Batch> hands = dealer_.deal(std::move(*batch));
    if (hands.empty()) return;
    for (const auto& [index, trainer] : crew_.trainers()) {
      const Batch& hand = hands[Mesh(config().trainer, index).replica.index];
      if (hand.last || hand.passes > 0 || !hand.groups.empty()) self_->send(trainer, hand);
    }
  }

  void conclude() {
    validate();
    if (saving_ != Saving::nowhere) return;
    if (!std::exchange(final_ordered_, true)) return save({.in_place = true, .write_final = true});
    if (ledger_.awaits_held_out()) return;
    outcome_.complete = true;
    finish();
  }

  void validate() {
    if (std::exchange(validated_step_, ledger_.position().step) == ledger_.position().step) return;
    assign(ledger_.admit_held_out(plan_->held_out, steady_seconds()));
  }

  void assign(std::vector<Ledger::Assignment> assignments) {
    for (auto& [worker, request] : assignments) self_->send(crew_.rollout(worker), std::move(request));
  }

  void reissue_overdue() {
    for (auto& [old_worker, old_id, replacement] : ledger_.reissue_overdue(steady_seconds())) {
      event("reissued", -1,
            fmt::format("row {} of step {} missed its deadline on rollout worker {}, and is issued again",
                        replacement.request.row, replacement.request.step, old_worker));
      self_->send(crew_.rollout(old_worker), Cancel{old_id});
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
    order.state = {.position = ledger_.position(), .elapsed_seconds = elapsed(), .data_checksum = plan_->data_checksum};
    save_due_ = false;
    saving_ = Saving::with_trainer;
    load_trainers();
    awaited_shares_ = savers_;
    for (std::int64_t rank = 0; rank < savers_; ++rank) self_->send(crew_.trainers().at(rank), order);
  }

  void pass_to_writer(const Save& save) {
    if (--awaited_shares_ > 0 || saving_ != Saving::with_trainer) return;
    saving_ = Saving::with_writer;
    self_->send(writer_, save);
  }

  void on_saved(Saved saved) {
    saving_ = Saving::nowhere;
    saved_step_ = saved.step;
  }

  void on_pulse(Pulse pulse) {
    progress_at_ = steady_seconds();
    tokens_sampled_ += pulse.tokens_sampled;
  }

  double elapsed() const { return plan_->start.elapsed_seconds + (has_begun() ? steady_seconds() - started_ : 0); }

  /// Throws if the run has stalled.
  void tick(const char* activity) {
    const double now = steady_seconds();
    self_->delayed_send(self_, timespan_of(tick_seconds), Work{});
    self_->send(cast_.monitor, Status{activity, tokens_sampled_, elapsed()});
    // A gap between ticks means that the whole process was suspended, which is nobody's stall.
    if (now - std::exchange(ticked_at_, now) > 8 * tick_seconds) progress_at_ = now;
    // The lobby has the deadline for joining, and can name who is missing.
    const double joining = crew_.has_all() || process().server().empty() ? 0 : config().cluster.join_seconds;
    if (now - progress_at_ < config().run.stall_seconds + joining) return;
    progress_at_ = now;
    std::string awaited = ledger_.waiting_for();
    if (saving_ != Saving::nowhere) awaited = "a checkpoint to be written";
    if (!has_begun()) awaited = "the weights to load";
    throw Error("nothing moved for {} s while waiting for {}. If the run is only slow, raise run.stall_seconds",
                config().run.stall_seconds, awaited);
  }

  void on_failed(const Failed& failed) {
    if (crew_.is_extra(failed.role, failed.rank)) {
      if (!crew_.remove_rollout(failed.rank)) return;
      self_->send(cast_.monitor, make_event("left", failed.role, failed.rank, -1, failed.reason));
      return assign(ledger_.remove_worker(failed.rank, steady_seconds()));
    }
    if (failed.kind == Kind::consequence && sender<CoordinatorActor>() != cast_.coordinator) {
      return self_->delayed_send(self_, timespan_of(consequence_seconds), failed);
    }
    note(failed);
    // Weights that a role has failed with may be the cause, and must not push out a good checkpoint.
    stop(/*save=*/failed.kind == Kind::lost || failed.kind == Kind::consequence || failed.role == "reward");
  }

  /// The first cause is the one that the run ends with.
  void note(const Failed& failed) {
    self_->send(cast_.monitor, make_event("failed", failed.role, failed.rank, -1, failed.reason));
    if (outcome_.failure.reason.empty()) outcome_.failure = failed;
    const bool trainer_ended = failed.role == "trainer" && failed.rank < savers_ && failed.kind != Kind::consequence;
    const bool writer_ended = failed.role == "checkpoint_writer" || failed.role == "tracker";
    if (trainer_ended || writer_ended) ending_ = Ending::nothing;
    // What the trainer has handed over, its engine can still serve.
    if (writer_ended || (trainer_ended && saving_ == Saving::with_trainer)) saving_ = Saving::nowhere;
  }

  void stop(bool save) {
    if (!save || !trainers_loading_) ending_ = Ending::nothing;
    self_->anon_send(owner_, Halt{});
    event("stopping", -1, ending_ == Ending::nothing ? "stopping" : "stopping: saving the steps that are finished");
    self_->become(stopping());
    if (ending_ == Ending::nothing) return wind_down();
    halt_saver(0);
  }

  /// All have been told to halt by then, so asking one after the other costs no time.
  void halt_saver(std::int64_t rank) {
    self_->request(crew_.trainers().at(rank), timespan_of(std::min(halt_seconds, config().run.stall_seconds)), Halt{})
        .then(
            [this, rank](Done) {
              if (rank + 1 < savers_) return halt_saver(rank + 1);
              if (ending_ == Ending::halt_trainer) ending_ = Ending::save;
              wind_down();
            },
            [this, rank](const caf::error&) {
              note({"trainer", rank, "it did not answer the order to stop, so its last steps are not saved"});
              wind_down();
            });
  }

  void wind_down() {
    if (saving_ != Saving::nowhere || ending_ == Ending::halt_trainer) return;
    if (std::exchange(ending_, Ending::nothing) == Ending::save && ledger_.position().step > saved_step_) {
      return save({.in_place = true});
    }
    finish();
  }

  void finish() {
    outcome_.step = saved_step_;
    event("end", saved_step_, "", {{"peak_memory_mib", std::round(peak_memory_mib())}});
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

  std::shared_ptr<const Plan> plan_;
  caf::actor owner_;
  std::vector<caf::actor> roles_;
  WriterActor writer_;

  Crew crew_;
  Ledger ledger_;
  Dealer dealer_;
  /// The first trainers, which have a checkpoint between them.
  std::int64_t savers_, awaited_shares_ = 0;
  std::int64_t saved_step_, validated_step_ = -1, tokens_sampled_ = 0;
  bool trainers_loading_ = false, save_due_ = false, final_ordered_ = false;
  Saving saving_ = Saving::nowhere;
  Ending ending_ = Ending::halt_trainer;
  double started_ = 0, step_started_ = 0, ticked_at_ = 0, progress_at_ = 0;
  Outcome outcome_;
};

}  // namespace

CoordinatorActor spawn_coordinator(caf::actor_system& system, std::shared_ptr<Process> process, Head head,
                                   caf::actor owner) {
  return spawn_role<CoordinatorRole>(system, {std::move(process)}, "coordinator", 0, std::move(head), std::move(owner));
}

}  // namespace troupe
