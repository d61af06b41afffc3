#include <troupe/actors/context.hpp>

namespace troupe {

using caf::actor_cast;

std::vector<caf::actor> RoleContext::handles() const {
  return {actor_cast<caf::actor>(coordinator), actor_cast<caf::actor>(monitor), actor_cast<caf::actor>(tracker),
          actor_cast<caf::actor>(rendezvous), actor_cast<caf::actor>(gateway)};
}

RoleContext RoleContext::from(std::shared_ptr<Process> process, const std::vector<caf::actor>& handles) {
  return {std::move(process),
          actor_cast<CoordinatorActor>(handles.at(0)),
          actor_cast<MonitorActor>(handles.at(1)),
          actor_cast<TrackerActor>(handles.at(2)),
          actor_cast<RendezvousActor>(handles.at(3)),
          actor_cast<GatewayActor>(handles.at(4))};
}

Peer peer_of(const std::string& role, std::int64_t rank, std::int64_t incarnation) {
  static const std::string machine = machine_id();
  return {fmt::format("{} {}{}", role, rank, incarnation > 0 ? fmt::format(" (restart {})", incarnation) : ""),
          machine};
}

std::vector<caf::actor> spawn_worker(caf::actor_system& system, const RoleContext& context, const Place& place,
                                     const std::vector<Role>& own_roles) {
  const RoleSpec& role = context.process->roles.at(place.role);
  const bool has_weights = role.kind == RoleKind::trainer || samples(role.kind) || !role.model.empty();
  const Engine engine = has_weights ? spawn_checkpoint_engine(system, context, place.role, place.rank) : Engine();
  std::vector<caf::actor> actors;
  if (role.kind == RoleKind::trainer) {
    actors.push_back(actor_cast<caf::actor>(spawn_trainer(system, context, place, engine)));
  } else if (role.kind == RoleKind::sampler) {
    actors.push_back(actor_cast<caf::actor>(spawn_rollout(system, context, place, engine)));
  } else if (role.kind == RoleKind::follower) {
    actors.push_back(spawn_follower(system, context, place, engine));
  } else {
    actors.push_back(actor_cast<caf::actor>(spawn_role_worker(system, context, place, engine, own_roles)));
  }
  if (has_weights) actors.push_back(actor_cast<caf::actor>(engine.actor));
  return actors;
}

}  // namespace troupe
