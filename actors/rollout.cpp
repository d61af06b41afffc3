// Consumes: requests from the coordinator, and versions, which the checkpoint engine puts into a shadow copy.
// Produces: finished groups, and with tools each turn, for the reward role.
// Waits for: a request, the reply to a turn, or the version that its next request needs.
// States: loading, generating, offloaded. With rollout.offload it is offloaded whenever it waits.

#include <limits>
#include <optional>

#include <troupe/actors/computing_role.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/rollout/sampler.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>

namespace troupe {
namespace {

class RolloutRole : public ComputingRole<RolloutActor> {
 public:
  RolloutRole(Role role, Engine engine, std::size_t slot)
      : ComputingRole(std::move(role), std::move(engine), slot, /*core_weight=*/1),
        sampler_(setup().model, config(), setup().kv_pages, setup().has_tools),
        weights_(setup().model.spec, config(), device_) {}

  Behavior start() {
    event("start");
    if (setup().model.spec.has_adapters()) {
      self_->request(engine_.actor, caf::infinite, Pull{Channel::frozen}, process().sinks.put(weights_.frozen_sink()))
          .then([this](Pulled) { join(); }, ignore_error());
    } else {
      join();
    }
    weights_.populate();
    return loading();
  }

 private:
  bool offloads() const { return !config().rollout.offload.empty(); }

  void join() { self_->send(cast_.coordinator, Joined{"rollout", rank(), process().incarnation}); }

  Behavior loading() {
    event("loading");
    return {
        [](const Request&) -> caf::result<void> { return caf::skip(); },
        [](const Reply&) {},
        [](Cancel) -> caf::result<void> { return caf::skip(); },
        [this](Published published) { learn(published); },
        [this](Work) {
          take_turn();
          swap_if_free();
          self_->become(offloads() ? offloaded() : generating());
          self_->send(cast_.coordinator, Ready{"rollout", rank(), process().incarnation});
        },
    };
  }

  Behavior generating() {
    if (offloads()) doing("onload");
    weights_.onload();
    memory_event("generating", sampler_.scheduler().version());
    return serving([this] { decode(); });
  }

  Behavior offloaded() {
    doing("offload");
    weights_.offload();
    if (lists(config().rollout.offload, "kv_cache")) sampler_.release_cache();
    release_spare_memory();
    waiting();
    memory_event("offloaded", sampler_.scheduler().version());
    return serving([this] {
      if (!sampler_.scheduler().has_work()) return;
      request_turn();
      self_->become(generating());
    });
  }

  /// Requests and versions are taken alike in both states.
  Behavior serving(const std::function<void()>& work) {
    return {
        [this](Request& request) {
          sampler_.scheduler().submit(std::move(request));
          request_turn();
        },
        [this](Reply& reply) {
          if (auto complete = sampler_.resume(std::move(reply)); !complete.empty()) pass_on(std::move(complete));
          request_turn();
        },
        [this](Cancel cancel) {
          sampler_.scheduler().cancel(cancel.request);
          request_turn();
        },
        [this](Published published) { learn(published); },
        [this, work](Work) {
          take_turn();
          swap_if_free();
          pull_if_wanted();
          work();
        },
    };
  }

  void learn(Published published) {
    sampler_.scheduler().published(published.version);
    pull_if_wanted();
  }

  void pull_if_wanted() {
    const auto want = sampler_.scheduler().next_pull();
    if (!want) return;
    // The loader's buckets are not used again.
    const bool keeps_mapped = sampler_.scheduler().version() >= 0 && !lists(config().rollout.offload, "parameters");
    const Pull order{Channel::sampler, want->newer_than, want->oldest, keeps_mapped};
    self_->request(engine_.actor, caf::infinite, order, process().sinks.put(weights_.shadow_sink()))
        .then(
            [this](Pulled pulled) {
              sampler_.scheduler().arrived(pulled.version);
              request_turn();
            },
            ignore_error());
  }

  void swap_if_free() {
    const std::optional<std::int64_t> shadow = sampler_.scheduler().shadow();
    if (!shadow || !sampler_.scheduler().can_swap()) return;
    const double started = steady_seconds();
    weights_.swap();
    sampler_.scheduler().swapped(*shadow);
    pull_if_wanted();
    event("swapped", sampler_.scheduler().version(), "",
          {{"pause_seconds", steady_seconds() - started},
           {"decode_step_seconds", step_seconds_},
           {"peak_memory_mib", std::round(peak_memory_mib())}});
  }

  void decode() {
    const std::int64_t before = sampler_.tokens_drawn();
    const double started = steady_seconds();
    std::optional<std::vector<Group>> complete;
    try {
      between_layers();
      complete = sampler_.step(weights_.serving(), [this] {
        // Only a step with work to do comes here.
        doing("sample", sampler_.scheduler().version());
        between_layers();
      });
    } catch (const Halted&) {
      return self_->quit();
    }
    if (!complete) {
      pass_on({});
      return rest();
    }
    step_seconds_ = steady_seconds() - started;
    if (before == 0 && sampler_.tokens_drawn() > 0) event("first_token");
    pulse(sampler_.tokens_drawn() - before);
    for (Turn& turn : sampler_.take_turns()) self_->send(cast_.reward, std::move(turn));
    pass_on(std::move(*complete));
    request_turn();
  }

  void pass_on(std::vector<Group> complete) {
    // Before its last groups leave: a trainer on the same device starts once those are scored.
    if (offloads() && !sampler_.scheduler().has_work()) self_->become(offloaded());
    for (Group& group : complete) self_->send(cast_.reward, std::move(group));
  }

  Sampler sampler_;
  SamplerWeights weights_;
  /// Of the latest step.
  double step_seconds_ = std::numeric_limits<double>::quiet_NaN();
};

}  // namespace

RolloutActor spawn_rollout(caf::actor_system& system, const Cast& cast, const Place& place, const Engine& engine) {
  return spawn_role<RolloutRole>(system, cast, "rollout", place.rank, engine, place.slot);
}

}  // namespace troupe
