#pragma once

#include <memory>
#include <vector>

#include <caf/fwd.hpp>

#include <troupe/actors/messages.hpp>
#include <troupe/actors/process.hpp>
#include <troupe/actors/role.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/plan/plan.hpp>

namespace troupe {

/// The context that every role is given: its process, and the roles of process 0 that it may address.
struct RoleContext {
  std::shared_ptr<Process> process;
  CoordinatorActor coordinator;
  MonitorActor monitor;
  TrackerActor tracker;
  RendezvousActor rendezvous;
  /// The gateway is empty in a run without episodes.
  GatewayActor gateway;
  /// The incarnation counts the workers that have had this worker's place before.
  std::int64_t incarnation = 0;

  /// Returns the actors in a form that a message can carry.
  std::vector<caf::actor> handles() const;
  static RoleContext from(std::shared_ptr<Process> process, const std::vector<caf::actor>& handles);
};

/// A role's checkpoint engine, and the place where the role publishes what the engine is to serve.
struct Engine {
  EngineActor actor;
  std::shared_ptr<Staging> staging;
};

Peer peer_of(const std::string& role, std::int64_t rank, std::int64_t incarnation = 0);

/// The observers of a run, beside its logs.
struct Audience {
  bool show_progress = false;
  /// The listener is called as a Monitor::Listener is. It may be empty.
  std::function<void(const std::string& name, const Json& line)> listener;
};

/// The state that only process 0 has.
struct Head {
  std::shared_ptr<const Plan> plan;
  /// The loader sends these tensors to the workers.
  StartTensors tensors;
  Audience audience;
};

/// Starts the roles of process 0. `owner` gets the handles of their RoleContext, and what Coordinator::Post has for it.
/// The owner has to start the workers and to end the monitor.
CoordinatorActor spawn_coordinator(caf::actor_system& system, std::shared_ptr<Process> process, Head head,
                                   caf::actor owner);

/// Starts a worker, which joins the coordinator, and any engine that it needs.
std::vector<caf::actor> spawn_worker(caf::actor_system& system, const RoleContext& context, const Place& place,
                                     const std::vector<Role>& own_roles);

MonitorActor spawn_monitor(caf::actor_system& system, const RoleContext& context, std::shared_ptr<const Plan> plan,
                           Audience audience);
TrackerActor spawn_tracker(caf::actor_system& system, const RoleContext& context);
RendezvousActor spawn_rendezvous(caf::actor_system& system, const RoleContext& context);
RewardActor spawn_reward(caf::actor_system& system, const RoleContext& context, std::shared_ptr<const Plan> plan);
GatewayActor spawn_gateway(caf::actor_system& system, const RoleContext& context, std::shared_ptr<const Plan> plan);
Engine spawn_checkpoint_engine(caf::actor_system& system, const RoleContext& context, const std::string& role,
                               std::int64_t rank);
EngineActor spawn_loader(caf::actor_system& system, const RoleContext& context, const StartTensors& tensors);
WriterActor spawn_checkpoint_writer(caf::actor_system& system, const RoleContext& context, const Engine& engine,
                                    Provenance provenance);
TrainerActor spawn_trainer(caf::actor_system& system, const RoleContext& context, const Place& place,
                           const Engine& engine);
RolloutActor spawn_rollout(caf::actor_system& system, const RoleContext& context, const Place& place,
                           const Engine& engine);

caf::actor spawn_follower(caf::actor_system& system, const RoleContext& context, const Place& place,
                          const Engine& engine);
/// Spawns a worker of a source, a stage or a listener. Only a stage with a model has an engine.
WorkerActor spawn_role_worker(caf::actor_system& system, const RoleContext& context, const Place& place,
                              const Engine& engine, const std::vector<Role>& own_roles);

/// Blocks until each rank of the group has called it, and returns their bytes. Throws as a collective does.
std::vector<std::string> gather_at_rendezvous(caf::actor_system& system, const RoleContext& context, const Gather& own);

}  // namespace troupe
