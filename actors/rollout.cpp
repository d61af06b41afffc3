// Consumes: requests from the coordinator, and versions, which the checkpoint engine puts into a shadow copy.
// Produces: finished groups, for the reward role.
// Waits for: a request, or the version that its next request needs.
// States: loading, generating.

#include <limits>
#include <optional>

#include <troupe/actors/role.hpp>
#include <troupe/engine/rollout/sampler.hpp>

namespace troupe {
namespace {

class RolloutRole : public Role<RolloutActor> {
 public:
  RolloutRole(Role role, EngineActor engine)
      : Role(std::move(role)),
        engine_(std::move(engine)),
        seat_(process().cores, 1),
        sampler_(setup().model, config(), setup().kv_pages),
        serving_(setup().model.spec),
        shadow_(setup().model.spec) {}

  Behavior start() {
    event("start");
    self_->send(cast_.coordinator, Joined{"rollout", rank()});
    pull();
    shadow_.weights->populate();
    return loading();
  }

 private:
  struct Copy {
    explicit Copy(const ModelSpec& spec)
        : weights(std::make_shared<Weights>(spec, Weights::Layout::decoding)),
          sink(sink_for({{"", weights.get()}}, weights)) {}

    std::shared_ptr<Weights> weights;
    std::shared_ptr<Sink> sink;
  };

  Behavior loading() {
    event("loading");
    return {
        [](const Request&) -> caf::result<void> { return caf::skip(); },
        [](Cancel) -> caf::result<void> { return caf::skip(); },
        [this](Work) {
          take_turn();
          swap_if_free();
          self_->become(generating());
          self_->send(cast_.coordinator, Ready{"rollout", rank()});
        },
    };
  }

  Behavior generating() {
    event("generating");
    return {
        [this](Request& request) {
          sampler_.scheduler().submit(std::move(request));
          request_turn();
        },
        [this](Cancel cancel) {
          sampler_.scheduler().cancel(cancel.request);
          request_turn();
        },
        [this](Work) {
          take_turn();
          swap_if_free();
          decode();
        },
    };
  }

  void pull() {
    const std::int64_t ticket = process().sinks.put(shadow_.sink);
    self_->request(engine_, caf::infinite, Pull{Channel::sampler, ticket, sampler_.scheduler().version()})
        .then(
            [this](Pulled pulled) {
              shadow_version_ = pulled.version;
              sampler_.scheduler().expect_swap();
              request_turn();
            },
            ignore_error());
  }

  void swap_if_free() {
    if (!shadow_version_ || !sampler_.scheduler().can_swap()) return;
    const double started = steady_seconds();
    std::swap(serving_, shadow_);
    sampler_.scheduler().swapped(*shadow_version_);
    shadow_version_.reset();
    pull();
    event("swapped", sampler_.scheduler().version(), "",
          {{"pause_seconds", steady_seconds() - started}, {"decode_step_seconds", step_seconds_}});
  }

  void decode() {
    const std::int64_t before = sampler_.tokens_drawn();
    const double started = steady_seconds();
    std::optional<std::vector<Group>> complete;
    try {
      between_layers(seat_);
      complete = sampler_.step(*serving_.weights, [this] { between_layers(seat_); });
    } catch (const Halted&) {
      self_->quit();
    }
    if (!complete) {
      seat_.rest();
      return;
    }
    step_seconds_ = steady_seconds() - started;
    if (before == 0 && sampler_.tokens_drawn() > 0) event("first_token");
    pulse(sampler_.tokens_drawn() - before);
    for (Group& group : *complete) self_->send(cast_.reward, std::move(group));
    request_turn();
  }

  EngineActor engine_;
  CoreShare::Seat seat_;
  Sampler sampler_;
  Copy serving_, shadow_;
  /// Of the latest step.
  double step_seconds_ = std::numeric_limits<double>::quiet_NaN();
  /// Set while the shadow holds a whole version. At other times the shadow is the engine's.
  std::optional<std::int64_t> shadow_version_;
};

}  // namespace

RolloutActor spawn_rollout(caf::actor_system& system, const Cast& cast, std::int64_t rank, const Engine& engine) {
  return spawn_role<RolloutRole>(system, cast, "rollout", rank, engine.actor);
}

}  // namespace troupe
