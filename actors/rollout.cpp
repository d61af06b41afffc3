// Consumes: requests from the coordinator, and versions, which the checkpoint engine puts into a shadow copy.
// Produces: finished groups, for the reward role.
// Waits for: a request, or the version that its next request needs.
// States: loading, generating.

#include <optional>

#include <troupe/actors/role.hpp>
#include <troupe/engine/rollout/sampler.hpp>

namespace troupe {
namespace {

class RolloutRole : public Role<RolloutActor> {
 public:
  static constexpr const char* name = "rollout";

  RolloutRole(Role role, EngineActor engine, RewardActor reward)
      : Role(std::move(role)),
        engine_(std::move(engine)),
        reward_(std::move(reward)),
        seat_(process().cores, 1),
        sampler_(plan().model, plan().config, plan().kv_pages),
        serving_(make_weights()),
        shadow_(make_weights()) {}

  Behavior start() {
    event("start");
    pull();
    shadow_->populate();
    return loading();
  }

 private:
  std::shared_ptr<Weights> make_weights() const {
    return std::make_shared<Weights>(plan().model.spec, Weights::Layout::decoding);
  }

  Behavior loading() {
    event("loading");
    return {
        [](const Request&) -> caf::result<void> { return caf::skip(); },
        [](Cancel) -> caf::result<void> { return caf::skip(); },
        [this](Work) {
          take_turn();
          swap_if_free();
          self_->become(generating());
          self_->send(cast_.coordinator, Ready{});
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
    const std::int64_t ticket = process().sinks.put({{{"", shadow_.get()}}, shadow_});
    self_->request(engine_, caf::infinite, Pull{ticket, sampler_.scheduler().version()})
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
    std::swap(serving_, shadow_);
    sampler_.scheduler().swapped(*shadow_version_);
    event("swapped", *shadow_version_);
    shadow_version_.reset();
    pull();
  }

  void decode() {
    const std::int64_t before = sampler_.tokens_drawn();
    std::optional<std::vector<Group>> complete;
    try {
      between_layers(seat_);
      complete = sampler_.step(*serving_, [this] { between_layers(seat_); });
    } catch (const Halted&) {
      self_->quit();
    }
    if (!complete) {
      seat_.rest();
      return;
    }
    if (before == 0 && sampler_.tokens_drawn() > 0) event("first_token");
    pulse(sampler_.tokens_drawn() - before);
    for (Group& group : *complete) self_->send(reward_, std::move(group));
    request_turn();
  }

  EngineActor engine_;
  RewardActor reward_;
  CoreShare::Seat seat_;
  Sampler sampler_;
  std::shared_ptr<Weights> serving_, shadow_;
  /// Set while the shadow holds a whole version. At other times the shadow is the engine's.
  std::optional<std::int64_t> shadow_version_;
};

}  // namespace

RolloutActor spawn_rollout(caf::actor_system& system, const Cast& cast, std::int64_t rank, const EngineActor& engine,
                           const RewardActor& reward) {
  return spawn_role<RolloutRole>(system, cast, rank, engine, reward);
}

}  // namespace troupe
