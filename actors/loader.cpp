// The loader is a checkpoint engine whose versions are files.
// Consumes: the model's files, or a checkpoint's. No other role reads them.
// Produces: the first version, published like any other but read a bucket at a time, as receivers open them.
// Waits for: the disk.

#include <caf/send.hpp>

#include <troupe/actors/role.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {

EngineActor spawn_loader(caf::actor_system& system, const Cast& cast, TensorSources tensors) {
  const Setup& setup = *cast.process->setup;
  const std::int64_t version = setup.start.position.step;
  caf::anon_send(cast.monitor, make_event("start", "loader", 0, version));
  const Engine engine = spawn_checkpoint_engine(system, cast, "loader", 0);
  const auto publish = [&](Channel channel, TensorSources published) {
    Manifest manifest = engine.staging->publish(channel, version, Snapshot::Kind::streamed, std::move(published));
    caf::anon_send(cast.tracker, Announce{std::move(manifest), peer_of("loader", 0)},
                   caf::actor_cast<caf::actor>(engine.actor));
  };
  TensorSources weights(tensors.begin(), tensors.begin() + std::ssize(setup.model.spec.weights));
  // A file in 16 bits stays so for a float32 sampler, which widens it without loss.
  if (const std::string dtype = sampler_dtype(setup.config); dtype != "F32") weights = troupe::cast(weights, dtype);
  publish(Channel::sampler, std::move(weights));
  publish(Channel::trainer, std::move(tensors));
  return engine.actor;
}

}  // namespace troupe
