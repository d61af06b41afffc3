// Each role that sends or receives tensors has one, which reports in that role's name.
// As a holder:   consumes the role's published versions, and those that it receives; lends their buckets to readers.
// As a receiver: consumes the role's sinks; fills each over UCX with a whole, verified version.
// Waits for: a newer version and the holder's buckets, which the coordinator's watch covers; for each slice, at most
// cluster.timeout_seconds. If a relay fails it, it turns to the sources.

#include <map>

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/config/derived.hpp>

namespace troupe {
namespace {

class EngineRole : public RoleActor<EngineActor>, CheckpointEngine::Post {
 public:
  EngineRole(RoleActor role, std::shared_ptr<Staging> staging)
      : RoleActor(std::move(role)),
        engine_(peer(), staging, process().ucx, config().cluster.timeout_seconds, *this),
        seat_(process().cores, 1) {
    process().kept.put(std::move(staging));
    process().kept.put(engine_.loans());
  }

  Behavior start() {
    self_->send(context_.monitor, make_event("start", "checkpoint_engine", rank(), -1, "of " + peer().name));
    return {
        [this](const Pull& pull, std::int64_t ticket) {
          engine_.pull(pull, process().sinks.take(ticket));
          return promise_ = self_->make_response_promise<Pulled>();
        },
        [this](Open& open) {
          peers_[open.reader] = sender<EngineActor>();
          handle(std::move(open));
        },
        [this](Route& route, const std::vector<caf::actor>& holders) {
          for (std::size_t i = 0; i < holders.size(); ++i) {
            peers_[route.holders[i]] = caf::actor_cast<EngineActor>(holders[i]);
          }
          handle(std::move(route));
        },
        [this](const Gone& gone) {
          handle(gone);
          peers_.erase(gone.peer);
        },
        [this](Opened& opened) { handle(std::move(opened)); },
        [this](const Release& release) { handle(release); },
        [this](Withdraw withdraw) { handle(withdraw); },
        [this](Work) {
          take_turn();
          seat_.work();
          pulse();
          if (!engine_.work(steady_seconds())) seat_.rest();
        },
    };
  }

 private:
  void handle(CheckpointEngine::Message message) { engine_.handle(std::move(message), steady_seconds()); }

  void to_tracker(std::variant<Seek, Whole> message) override { send_any(context_.tracker, std::move(message)); }
  void to_peer(const std::string& name, std::variant<Open, Opened, Release> message) override {
    // A peer that has ended has no handle.
    if (const EngineActor& other = peers_.at(name)) send_any(other, std::move(message));
  }
  void pulled(std::int64_t version) override { std::exchange(promise_, {}).deliver(Pulled{version}); }
  void wake() override { request_turn(); }
  void log(std::string name, std::int64_t version, std::string detail, std::vector<Figure> figures) override {
    event(std::move(name), version, std::move(detail), std::move(figures));
  }

  CheckpointEngine engine_;
  CoreShare::Seat seat_;
  std::map<std::string, EngineActor> peers_;
  caf::typed_response_promise<Pulled> promise_;
};

}  // namespace

Engine spawn_checkpoint_engine(caf::actor_system& system, const RoleContext& context, const std::string& role,
                               std::int64_t rank) {
  const Process& process = *context.process;
  const auto bucket_bytes = static_cast<std::size_t>(bucket_mib(process.config) * (1 << 20));
  auto staging = std::make_shared<Staging>(
      std::make_shared<BucketPool>(process.ucx, process.server(), bucket_bytes),
      versions_to_keep(process.config, process.setup && process.setup->prompts.held_out_count > 0));
  return {spawn_role<EngineRole>(system, context, role, rank, staging), staging};
}

}  // namespace troupe
