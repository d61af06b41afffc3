// The loader is a checkpoint engine whose versions are files.
// Consumes: the model's files, or a checkpoint's. No worker reads them.
// Produces: the first version, published like any other but read a bucket at a time, as receivers open them. A trainer
// is offered only its own share, and a stage its own model.
// Waits for: the disk.

#include <caf/send.hpp>

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/stages/stage_work.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

EngineActor spawn_loader(caf::actor_system& system, const RoleContext& context, const StartTensors& tensors) {
  const Setup& setup = *context.process->setup;
  const std::int64_t version = setup.start.position.step;
  caf::anon_send(context.monitor, make_event("start", "loader", 0, version));
  const Engine engine = spawn_checkpoint_engine(system, context, "loader", 0);
  const auto publish = [&](Channel channel, std::int64_t number, TensorSources published) {
    Manifest manifest = engine.staging->publish(channel, number, Snapshot::Kind::streamed, std::move(published));
    caf::anon_send(context.tracker, Announce{std::move(manifest), peer_of("loader", 0)},
                   caf::actor_cast<caf::actor>(engine.actor));
  };
  // A file in 16 bits stays so for a float32 sampler, which widens it without loss. But a checkpoint that keeps older
  // versions has one type for all.
  const auto for_samplers = [&, dtype = sampler_dtype(setup.config)](const TensorSources& weights) {
    const bool stays = dtype == "F32" && !setup.config.run.deterministic;
    return cut_for_ranks(setup.model.spec, stays ? weights : troupe::cast(weights, dtype),
                         setup.config.rollout.tensor_parallel);
  };
  const RoleTable& roles = context.process->roles;
  if (roles.first(RoleKind::sampler) != nullptr) {
    if (setup.model.spec.has_adapters()) publish(Channel::frozen, version, for_samplers(tensors.original));
    for (const auto& [number, weights] : tensors.older) publish(Channel::sampler, number, for_samplers(weights));
    publish(Channel::sampler, version, for_samplers(tensors.trained));
  }
  // A worker that relays its model has to give back the bytes that it got.
  for (const auto& [role, model] : setup.stage_models) {
    publish(channel_of(roles, role), 0,
            setup.config.model.dtype == "float32" ? model.weights : cast(model.weights, "BF16"));
  }
  for (std::int64_t share = 0; share < Mesh(setup.config.trainer, 0).shares(); ++share) {
    publish(trainer_channel(share), version,
            tensors.for_trainer(setup.config, setup.model.spec, share, setup.critic ? &setup.critic->spec : nullptr));
  }
  return engine.actor;
}

}  // namespace troupe
