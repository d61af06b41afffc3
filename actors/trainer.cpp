// Consumes: the scored groups of one step at a time, from the coordinator, as they arrive.
// Produces: a report per step, a staged version every sync.every_steps, and the tensors of checkpoints.
// Waits for: its first weights, then for groups. Never for a receiver or the disk.
// States: loading, resident.

#include <troupe/actors/role.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/kernels/cpu/allocator.hpp>

namespace troupe {
namespace {

// Training a token costs about three times what sampling it does.
constexpr int core_weight = 3;

class TrainerRole : public Role<TrainerActor> {
 public:
  static constexpr const char* name = "trainer";

  TrainerRole(Role role, EngineActor engine, WriterActor writer)
      : Role(std::move(role)),
        engine_(std::move(engine)),
        writer_(std::move(writer)),
        seat_(process().cores, core_weight) {}

  Behavior start() {
    event("start");
    seat_.work();
    trainer_ =
        std::make_shared<Trainer>(plan().model.spec, plan().config,
                                  Trainer::Start{plan().start.position.step, plan().start.updates, plan().end.step});
    seat_.rest();
    self_->request(engine_, caf::infinite, Pull{process().sinks.put({trainer_->sink(), trainer_})})
        .then([this](Pulled) { self_->become(resident()); }, ignore_error());
    return loading();
  }

 private:
  Behavior loading() {
    event("loading");
    return {
        [](const Batch&) -> caf::result<void> { return caf::skip(); },
        [](const Save&) -> caf::result<void> { return caf::skip(); },
        [](Work) -> caf::result<void> { return caf::skip(); },
        [](Halt) { return Done{}; },
    };
  }

  Behavior resident() {
    event("resident", trainer_->version());
    return {
        [this](Batch& batch) {
          ensure(batch.step == trainer_->version() + 1, "the trainer gets one step at a time");
          trainer_->add(std::move(batch.groups));
          has_all_groups_ = batch.last;
          request_turn();
        },
        [this](Save& save) { hand_over(save); },
        [this](Work) {
          take_turn();
          try {
            work();
          } catch (const Halted&) {
            // The weights are still those of the last whole step, which is what a checkpoint keeps.
            seat_.rest();
          }
        },
        // The answer follows the report of any step that is finished, and no other will be.
        [](Halt) { return Done{}; },
    };
  }

  void work() {
    between_layers(seat_);
    if (trainer_->has_work()) {
      trainer_->run_micro_batch([this] { between_layers(seat_); });
      request_turn();
      return;
    }
    if (std::exchange(has_all_groups_, false)) finish_step();
    seat_.rest();
  }

  void finish_step() {
    StepReport report = trainer_->finish_step();
    // Only held-out prompts are sampled with the last version.
    report.published = report.step == plan().end.step ? !plan().held_out.prompts.empty()
                                                      : report.step % plan().config.sync.every_steps == 0;
    if (report.published) {
      const double started = steady_seconds();
      process().staging.publish(Snapshot::Kind::copied, report.step, name, trainer_->weights().sources(/*copy=*/false));
      report.sync_seconds = steady_seconds() - started;
    }
    self_->send(cast_.coordinator, report);
    if (report.published) self_->send(engine_, Staged{});
  }

  void hand_over(Save& save) {
    ensure(save.state.position.step == trainer_->version(), "a checkpoint is of the step that the ledger stands at");
    trainer_->check_weights();
    // The copies take the place of the activations, which are not needed between steps.
    release_cached_memory();
    save.state.updates = trainer_->updates();
    save.tensors_ticket =
        process().checkpoints.put({trainer_->weights().sources(!save.last), trainer_->moments(!save.last)});
    self_->send(writer_, save);
  }

  EngineActor engine_;
  WriterActor writer_;
  CoreShare::Seat seat_;
  std::shared_ptr<Trainer> trainer_;
  bool has_all_groups_ = false;
};

}  // namespace

TrainerActor spawn_trainer(caf::actor_system& system, const Cast& cast, const EngineActor& engine,
                           const WriterActor& writer) {
  return spawn_role<TrainerRole>(system, cast, 0, engine, writer);
}

}  // namespace troupe
