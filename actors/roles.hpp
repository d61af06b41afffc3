#pragma once

#include <memory>

#include <caf/fwd.hpp>

#include <troupe/actors/messages.hpp>
#include <troupe/actors/process.hpp>

namespace troupe {

/// What every role is given: its process, and whom it reports to.
struct Cast {
  std::shared_ptr<Process> process;
  CoordinatorActor coordinator;
  MonitorActor monitor;
};

/// Runs the whole job, from `tensors` for its loader, and sends its Outcome to `owner`.
CoordinatorActor spawn_coordinator(caf::actor_system& system, std::shared_ptr<Process> process, caf::actor owner,
                                   TensorSources tensors);

MonitorActor spawn_monitor(caf::actor_system& system, const Cast& cast);
EngineActor spawn_checkpoint_engine(caf::actor_system& system, const Cast& cast, const LoaderActor& loader);
WriterActor spawn_checkpoint_writer(caf::actor_system& system, const Cast& cast);
LoaderActor spawn_loader(caf::actor_system& system, const Cast& cast, TensorSources tensors);
TrainerActor spawn_trainer(caf::actor_system& system, const Cast& cast, const EngineActor& engine,
                           const WriterActor& writer);
RewardActor spawn_reward(caf::actor_system& system, const Cast& cast);
RolloutActor spawn_rollout(caf::actor_system& system, const Cast& cast, std::int64_t rank, const EngineActor& engine,
                           const RewardActor& reward);

}  // namespace troupe
