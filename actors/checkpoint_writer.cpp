// The checkpoint engine's second thread, so that a slow disk never holds up a transfer.
// Consumes: the trainer's tensors, one checkpoint at a time.
// Produces: checkpoints/step_N and final/.
// Waits for: the logs to reach the disk, so that no checkpoint is ahead of them; then for the disk.

#include <troupe/actors/role.hpp>
#include <troupe/kernels/cpu/allocator.hpp>

namespace troupe {
namespace {

class WriterRole : public Role<WriterActor> {
 public:
  static constexpr const char* name = "checkpoint_writer";

  explicit WriterRole(Role role) : Role(std::move(role)), original_(plan().model.folder) {}

  Behavior start() {
    use_threads(1);
    event("start");
    return {[this](const Save& save) {
      // Without the monitor the logs are lost, but the weights can still be kept.
      self_->request(cast_.monitor, caf::infinite, Flush{})
          .then([this, save](Done) { write(save); }, [this, save](const caf::error&) { write(save); });
    }};
  }

 private:
  void write(const Save& save) {
    const RunConfig& config = plan().config;
    const Checkpoint checkpoint =
        write_checkpoint(config, save.state, original_, process().checkpoints.take(save.tensors_ticket));
    // The folder that a resume started from may have been removed just now.
    original_ = checkpoint.model_folder();
    release_cached_memory();
    event("checkpoint", checkpoint.step);
    pulse();
    if (save.write_final) checkpoint.export_to(fs::path(config.run.dir) / "final");
    self_->send(cast_.coordinator, Saved{checkpoint.step});
  }

  fs::path original_;
};

}  // namespace

WriterActor spawn_checkpoint_writer(caf::actor_system& system, const Cast& cast) {
  return spawn_role<WriterRole>(system, cast, 0);
}

}  // namespace troupe
