// Consumes: its part of one step at a time, from the coordinator, as the groups arrive.
// Produces, on rank 0: a report per step, a version every sync.every_steps, and the tensors of checkpoints.
// Waits for: its first weights, then for groups, and at the end of a step for the other ranks. Never for a receiver or
// the disk.
// States: loading, resident.

#include <limits>

#include <troupe/actors/role.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/kernels/cpu/allocator.hpp>

namespace troupe {
namespace {

// Training a token costs about three times what sampling it does.
constexpr int core_weight = 3;

class TrainerRole : public Role<TrainerActor> {
 public:
  TrainerRole(Role role, Engine engine)
      : Role(std::move(role)), engine_(std::move(engine)), seat_(process().cores, core_weight) {}

  Behavior start() {
    event("start");
    self_->send(cast_.coordinator, Joined{"trainer", rank()});
    return loading();
  }

 private:
  Behavior loading() {
    return {
        [this](Load) { unless_interrupted([this] { load(); }); },
        [](const Batch&) -> caf::result<void> { return caf::skip(); },
        [](const Save&) -> caf::result<void> { return caf::skip(); },
        [](Work) -> caf::result<void> { return caf::skip(); },
        [this](Halt) { return halt(); },
    };
  }

  Behavior resident() {
    event("resident", trainer_->version());
    self_->send(cast_.coordinator, Ready{"trainer", rank()});
    return {
        [](Load) { ensure(false, "a trainer loads once"); },
        [this](Batch& batch) {
          // It may have left the step before, which the other ranks have finished.
          if (process().halting.stop_requested()) return;
          trainer_->add(std::move(batch));
          request_turn();
        },
        [this](Save& save) { hand_over(save); },
        [this](Work) {
          take_turn();
          unless_interrupted([this] { work(); });
        },
        [this](Halt) { return halt(); },
    };
  }

  /// The answer follows the report of any step that is finished, and no other will be.
  Done halt() {
    process().halting.request_stop();
    return {};
  }

  /// After either interruption the weights are still those of the last whole step, which is what a checkpoint keeps.
  void unless_interrupted(const std::function<void()>& action) {
    try {
      action();
    } catch (const Halted&) {
      seat_.rest();
    } catch (const PeerError&) {
      seat_.rest();
      halt();
      self_->send(cast_.coordinator, failure_of(std::current_exception(), "trainer", rank()));
    }
  }

  void load() {
    event("loading");
    std::unique_ptr<Collectives> ranks = config().trainer.ranks > 1 ? join_ranks() : nullptr;
    seat_.work();
    const Trainer::Start start{setup().start.position.step, setup().start.updates, setup().end.step};
    trainer_ = std::make_shared<Trainer>(setup().model.spec, config(), start, std::move(ranks));
    seat_.rest();
    // It may relay them: no rank changes its weights before all have theirs.
    const std::int64_t ticket = process().sinks.put(sink_for(trainer_->targets(), trainer_));
    self_->request(engine_.actor, caf::infinite, Pull{Channel::trainer, ticket})
        .then([this](Pulled) { self_->become(resident()); }, ignore_error());
  }

  std::unique_ptr<Collectives> join_ranks() {
    const auto exchange = [this](const std::string& own) {
      return gather_at_rendezvous(self_->system(), cast_, rank(), own);
    };
    if (!process().server().empty()) {
      // UCC does not tell its transports, but it has the same devices to choose from.
      const std::int64_t next = (rank() + 1) % config().trainer.ranks;
      ucx::Worker worker(process().ucx);
      const ucx::Endpoint link(worker, exchange(process().server()).at(next), fmt::format("trainer {}", next));
      event("link", -1, fmt::format("gradients with trainer {} over {}", next, link.transports()));
    }
    // A slower rank may compute for any length of time. If it stalls or is lost, the coordinator halts this one.
    constexpr double deadline = std::numeric_limits<double>::infinity();
    return join_ucc_group({static_cast<std::size_t>(rank()), static_cast<std::size_t>(config().trainer.ranks), exchange,
                           process().ucx->devices(), deadline, process().halting.get_token()});
  }

  void work() {
    between_layers(seat_);
    if (trainer_->has_work()) {
      trainer_->run_micro_batch([this] { between_layers(seat_); });
      request_turn();
      return;
    }
    if (trainer_->has_all_batches()) finish_step();
    seat_.rest();
  }

  void finish_step() {
    // A slower rank on this host gets the cores meanwhile.
    seat_.rest();
    trainer_->reduce();
    seat_.work();
    StepReport report = trainer_->finish_step();
    if (rank() != 0) return;
    // Only held-out prompts are sampled with the last version.
    report.published =
        report.step == setup().end.step ? setup().has_held_out : report.step % config().sync.every_steps == 0;
    if (report.published) {
      // Samplers that wait for this version have left their cores by now.
      seat_.work();
      const double started = steady_seconds();
      publish(Channel::sampler, Snapshot::Kind::copied, trainer_->weights().sources(sampler_dtype(config())));
      report.sync_seconds = steady_seconds() - started;
    }
    self_->send(cast_.coordinator, report);
  }

  void publish(Channel channel, Snapshot::Kind kind, TensorSources tensors) {
    Manifest manifest = engine_.staging->publish(channel, trainer_->version(), kind, std::move(tensors));
    self_->send(cast_.tracker, Announce{std::move(manifest), peer()}, caf::actor_cast<caf::actor>(engine_.actor));
  }

  void hand_over(Save& save) {
    ensure(save.state.position.step == trainer_->version(), "a checkpoint is of the step that the ledger stands at");
    seat_.work();
    trainer_->check_weights();
    // The copies take the place of the activations, which are not needed between steps.
    release_cached_memory();
    publish(Channel::disk, save.last ? Snapshot::Kind::streamed : Snapshot::Kind::copied,
            sources_of(trainer_->targets(), trainer_));
    seat_.rest();
    save.state.updates = trainer_->updates();
    self_->send(cast_.coordinator, save);
  }

  Engine engine_;
  CoreShare::Seat seat_;
  std::shared_ptr<Trainer> trainer_;
};

}  // namespace

TrainerActor spawn_trainer(caf::actor_system& system, const Cast& cast, std::int64_t rank, const Engine& engine) {
  return spawn_role<TrainerRole>(system, cast, "trainer", rank, engine);
}

}  // namespace troupe
