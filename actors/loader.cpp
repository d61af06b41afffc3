// Consumes: the model's files, or a checkpoint's. No other role reads the weights in them.
// Produces: the first version, published like any other but read a bucket at a time, as receivers open them.
// Waits for: the disk.

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

class LoaderRole : public Role<LoaderActor> {
 public:
  static constexpr const char* name = "loader";

  LoaderRole(Role role, std::weak_ptr<Snapshot> version) : Role(std::move(role)), version_(std::move(version)) {}

  Behavior start() {
    event("start", plan().start.position.step);
    return {[this](Read read) {
      const std::shared_ptr<Snapshot> snapshot = version_.lock();
      ensure(snapshot != nullptr, "only a version that is on loan is read");
      return Ticket{process().buckets.put(snapshot->open(read.bucket))};
    }};
  }

 private:
  // Weak, so that the files close once a newer version is out: a resume's checkpoint is removed later on.
  std::weak_ptr<Snapshot> version_;
};

}  // namespace

LoaderActor spawn_loader(caf::actor_system& system, const Cast& cast, TensorSources tensors) {
  // This only lays the tensors out. It is done before any receiver exists, so none has to be told.
  Staging& staging = cast.process->staging;
  staging.publish(Snapshot::Kind::streamed, cast.process->plan.start.position.step, LoaderRole::name,
                  std::move(tensors));
  return spawn_role<LoaderRole>(system, cast, 0, std::weak_ptr(staging.newest()));
}

}  // namespace troupe
