// Consumes: workers as they join; picks, groups from each role that they pass, step reports, and every role's pulses
// and failures. Produces: the other roles of process 0; tasks within the staleness bound; groups for the stages;
// batches; orders to save; the outcome. Waits for: all of them, for at most run.stall_seconds without a sign of
// progress.

#include <map>

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/schedule/coordinator.hpp>

namespace troupe {
namespace {

Coordinator::Run run_of(const Plan& plan, bool supervised) {
  Coordinator::Run run{.config = plan.config,
                       .train = plan.train,
                       .held_out = plan.held_out,
                       .start = plan.start,
                       .validated = {.best = best_checkpoint(plan.config.run.dir, plan.held_out_checksum)},
                       .supervised = supervised,
                       .evaluates = plan.evaluates,
                       .own = plan.own,
                       .has_reward = plan.has_reward,
                       .picks = plan.picks};
  run.start.data_checksum = plan.data_checksum;
  run.earlier_bests = best_steps(plan.config.run.dir, plan.held_out_checksum);
  for (const std::int64_t version : plan.start.unscored_versions) {
    if (!fs::exists(checkpoint_of(plan.config.run.dir, version).folder)) run.validated.unsaved.push_back(version);
  }
  const std::vector<Json> validations = read_validations(plan.config.run.dir);
  if (!validations.empty() && validations.back().at("checksum") == plan.held_out_checksum) {
    run.validated.version = validations.back().at("step");
  }
  return run;
}

class CoordinatorRole : public RoleActor<CoordinatorActor>, Coordinator::Post {
 public:
  CoordinatorRole(RoleActor role, Head head, caf::actor owner)
      : RoleActor(std::move(role)),
        plan_(std::move(head.plan)),
        owner_(std::move(owner)),
        coordinator_(run_of(*plan_, !process().server().empty()), *this, steady_seconds()) {
    caf::actor_system& system = self_->system();
    context_.coordinator = self_;
    context_.monitor = spawn_monitor(system, context_, plan_, std::move(head.audience));
    event("start", plan_->start.position.step);
    for (const auto& [checkpoint, text] : plan_->resume.damaged) event("damaged", checkpoint.step, text);
    context_.tracker = own(spawn_tracker(system, context_));
    context_.rendezvous = own(spawn_rendezvous(system, context_));
    if (process().roles.first(RoleKind::reward) != nullptr) own(spawn_reward(system, context_, plan_));
    if (plan_->max_episodes > 0) context_.gateway = own(spawn_gateway(system, context_, plan_));
    own(spawn_loader(system, context_, head.tensors));
    const Engine writers = spawn_checkpoint_engine(system, context_, "checkpoint_writer", 0);
    own(writers.actor);
    auto on_disk = head.tensors.older;
    on_disk[plan_->start.position.step] = head.tensors.trained;
    writer_ = own(spawn_checkpoint_writer(system, context_, writers,
                                          {plan_->model,
                                           {head.tensors.original.begin(), head.tensors.original.end()},
                                           plan_->model_checksums,
                                           plan_->train,
                                           plan_->date,
                                           plan_->code_checksums,
                                           plan_->model_commit,
                                           std::move(on_disk),
                                           plan_->critic}));
    self_->anon_send(owner_, context_.handles());
  }

  CoordinatorRole(const CoordinatorRole&) = delete;
  CoordinatorRole& operator=(const CoordinatorRole&) = delete;
  ~CoordinatorRole() override {
    for (const caf::actor& role : roles_) caf::anon_send_exit(role, caf::exit_reason::user_shutdown);
  }

  Behavior start() {
    self_->send(self_, Work{});
    return {
        [this](Joined& joined) {
          if (Known& known = workers_[{joined.role, joined.rank}]; joined.incarnation >= known.incarnation) {
            known = {joined.incarnation, sender<caf::actor>()};
          }
          coordinator_.handle(std::move(joined), steady_seconds());
        },
        pass_on<Ready>(),
        pass_on<Pulse>(),
        pass_on<Blocked>(),
        pass_on<Group>(),
        pass_on<Picks>(),
        pass_on<Answered>(),
        pass_on<Wished>(),
        pass_on<RunEvent>(),
        pass_on<StepReport>(),
        pass_on<Save>(),
        pass_on<Saved>(),
        pass_on<Stopped>(),
        pass_on<Failed>(),
        pass_on<Halt>(),
        [this](Work) {
          self_->delayed_send(self_, timespan_of(Coordinator::tick_seconds), Work{});
          coordinator_.tick(steady_seconds());
        },
    };
  }

 private:
  struct Known {
    std::int64_t incarnation = 0;
    caf::actor handle;
  };

  template <class Actor>
  Actor own(Actor role) {
    roles_.push_back(caf::actor_cast<caf::actor>(role));
    return role;
  }

  template <class Message>
  std::function<void(Message&)> pass_on() {
    return [this](Message& message) { coordinator_.handle(std::move(message), steady_seconds()); };
  }

  template <class Actor>
  void send_to(const std::string& role, std::int64_t rank, auto message) {
    send_any(caf::actor_cast<Actor>(workers_.at({role, rank}).handle), std::move(message));
  }

  void to_sampler(std::int64_t rank, std::variant<Task, Cancel, Published> message) override {
    if (!context_.gateway || std::holds_alternative<Published>(message))
      return send_to<RolloutActor>(sampler_role, rank, std::move(message));
    // A task goes through the gateway, so that it reaches its sampler ahead of its episodes' calls.
    if (const auto* cancel = std::get_if<Cancel>(&message)) return self_->send(context_.gateway, *cancel);
    self_->send(context_.gateway, Assignment{std::get<Task>(std::move(message)), rank},
                workers_.at({sampler_role, rank}).handle);
  }
  void to_trainer(std::int64_t rank, std::variant<Load, Batch, Save, Halt> message) override {
    send_to<TrainerActor>(trainer_role, rank, std::move(message));
  }
  void to_worker(const std::string& role, std::int64_t rank, std::variant<Group, PickCall, RunEvent> message) override {
    send_to<WorkerActor>(role, rank, std::move(message));
  }

  void to_writer(Save save) override { self_->send(writer_, std::move(save)); }
  void to_tracker(Retain retain) override { self_->send(context_.tracker, std::move(retain)); }
  void to_monitor(std::variant<Event, StepRecord, HeldOutRecord, Status> message) override {
    if (auto* event = std::get_if<Event>(&message)) *event = stamped(std::move(*event));
    send_any(context_.monitor, std::move(message));
  }
  void to_owner(std::variant<Failed, Wished, Stopping, Outcome> message) override {
    std::visit([this](auto& content) { self_->anon_send(owner_, std::move(content)); }, message);
  }

  std::shared_ptr<const Plan> plan_;
  caf::actor owner_;
  std::vector<caf::actor> roles_;
  WriterActor writer_;
  std::map<std::pair<std::string, std::int64_t>, Known> workers_;
  Coordinator coordinator_;
};

}  // namespace

CoordinatorActor spawn_coordinator(caf::actor_system& system, std::shared_ptr<Process> process, Head head,
                                   caf::actor owner) {
  return spawn_role<CoordinatorRole>(system, {std::move(process)}, "coordinator", 0, std::move(head), std::move(owner));
}

}  // namespace troupe
