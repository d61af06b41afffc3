// One worker of a source, a stage or a listener, whether that is a program's own or a teacher or a reward model.
// Consumes: one call at a time from the coordinator: for picks, for a group, or with a line of the logs.
// Produces: the picks, or the group as the stage has left it; then word that the call is answered.
// Waits for: any model of its own, from the loader; then for the role's code, which the coordinator's deadline covers.

#include <optional>

#include <troupe/actors/computing_role.hpp>
#include <troupe/actors/job.hpp>
#include <troupe/actors/own_roles.hpp>
#include <troupe/engine/stages/scoring_model.hpp>
#include <troupe/engine/stages/stage_work.hpp>

namespace troupe {
namespace {

/// A result of LibTorch's operators depends on their threads, so a run that repeats fixes those of a model.
int fixed_threads(const RunConfig& config) {
  return config.run.deterministic ? static_cast<int>(config.trainer.threads.value_or(0)) : 0;
}

class RoleWorker : public ComputingRole<WorkerActor> {
 public:
  RoleWorker(const RoleActor& role, Engine engine, std::size_t slot, std::vector<Role> own_roles)
      : ComputingRole(role, std::move(engine), slot, /*core_weight=*/2, fixed_threads(role.config())),
        code_(code_of(spec(), std::move(own_roles))),
        worker_{name(),        rank(),  spec().count,    setup().prompts.rows, config().run.seed,
                device_.str(), nullptr, &self_->system()},
        source_([this] { return code_.source(worker_); }) {}

  Behavior start() {
    event("start");
    join();
    if (code_.listener) self_->send(self_, Work{});
    spec().model.empty() ? report_ready() : load();
    return {
        [this](const PickCall& call) {
          answer("pick", [&] { self_->send(context_.coordinator, source_.answer(call)); });
        },
        [this](const Group& group) {
          answer("score", [&] {
            self_->send(context_.coordinator, run_stage([this](Group& own) { code_.stage(own, worker_); }, group));
          });
        },
        [this](const RunEvent& line) {
          answer("listen", [&] { code_.listener(line, Control::Wishes::control_of(wishes_), worker_); });
          pass_on_wishes();
        },
        [this](Work) {
          pass_on_wishes();
          self_->delayed_send(self_, timespan_of(0.05), Work{});
        },
    };
  }

 private:
  void load() {
    event("loading");
    model_ = std::make_shared<ScoringModel>(setup().stage_models.at(name()), config(), setup().date, device_,
                                            [this] { between_layers(); });
    worker_.model = model_.get();
    const std::int64_t ticket = process().sinks.put(sink_for({&model_->weights()}, model_));
    self_->request(engine_.actor, caf::infinite, Pull{channel_of(process().roles, name())}, ticket)
        .then(
            [this](Pulled) {
              memory_event("resident", -1);
              report_ready();
            },
            ignore_error());
  }

  void answer(std::string_view activity, const std::function<void()>& work) {
    // A listener still gets the lines that were on their way.
    if (process().halting.stop_requested() && !code_.listener) return;
    doing(activity);
    try {
      if (model_) seat_.work();
      work();
    } catch (const Halted&) {
      return rest();
    }
    rest();
    self_->send(context_.coordinator, Answered{name(), rank(), context_.incarnation});
  }

  /// Any thread may use a Control, at any time.
  void pass_on_wishes() {
    const Wished wished{wishes_->rollout_workers.exchange(0), wishes_->stop.exchange(false)};
    if (wished.more_samplers > 0 || wished.stops) self_->send(context_.coordinator, wished);
  }

  std::shared_ptr<ScoringModel> model_;
  Role code_;
  Worker worker_;
  SourceRunner source_;
  std::shared_ptr<Control::Wishes> wishes_ = std::make_shared<Control::Wishes>();
};

}  // namespace

WorkerActor spawn_role_worker(caf::actor_system& system, const RoleContext& context, const Place& place,
                              const Engine& engine, const std::vector<Role>& own_roles) {
  return spawn_role<RoleWorker>(system, context, place.role, place.rank, engine, place.slot, own_roles);
}

}  // namespace troupe
