// Consumes: the model's files, or a checkpoint's.
// Produces: the first version, staged like any other. Then it ends.
// Waits for: the disk.

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

class LoaderRole : public Role<LoaderActor> {
 public:
  static constexpr const char* name = "loader";

  LoaderRole(Role role, EngineActor engine, TensorSources tensors)
      : Role(std::move(role)), engine_(std::move(engine)), tensors_(std::move(tensors)) {}

  Behavior start() {
    event("start");
    request_turn();
    return {[this](Work) {
      for (TensorSource& tensor : tensors_) {
        tensor.read = [this, read = std::move(tensor.read)](std::size_t offset, std::span<std::byte> out) {
          read(offset, out);
          pulse();
        };
      }
      const std::int64_t version = plan().start.position.step;
      process().staging.publish(version, name, std::exchange(tensors_, {}));
      self_->send(engine_, Staged{});
      event("published", version);
      self_->quit();
    }};
  }

 private:
  EngineActor engine_;
  TensorSources tensors_;
};

}  // namespace

LoaderActor spawn_loader(caf::actor_system& system, const Cast& cast, const EngineActor& engine,
                         TensorSources tensors) {
  return spawn_role<LoaderRole>(system, cast, 0, engine, std::move(tensors));
}

}  // namespace troupe
