// A receiver like any other, whose sink is a set of files. So only process 0 needs the run folder.
// Consumes: the tensors that the trainers publish for the disk, one checkpoint at a time.
// Produces: checkpoints/step_N and final/.
// Waits for: its engine; for the logs to reach the disk, so that no checkpoint is ahead of them; then for the disk.

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

class WriterRole : public Role<WriterActor> {
 public:
  WriterRole(Role role, EngineActor engine, TensorSources original)
      : Role(std::move(role)),
        engine_(std::move(engine)),
        text_folder_(setup().model.folder),
        original_(std::move(original)) {}

  Behavior start() {
    use_threads(1);
    event("start");
    return {[this](const Save& save) {
      const std::int64_t step = save.state.position.step;
      if (fs::exists(checkpoint_of(config().run.dir, step).folder)) return finish(save);
      const auto draft =
          std::make_shared<CheckpointDraft>(config(), save.state, setup().model.spec, text_folder_, original_);
      const auto sink = std::make_shared<Sink>(std::bind_front(&CheckpointDraft::store, draft));
      self_->request(engine_, caf::infinite, Pull{Channel::disk, process().sinks.put(sink), step - 1})
          .then([this, save, draft](Pulled) { commit(save, draft); }, ignore_error());
    }};
  }

 private:
  void commit(const Save& save, const std::shared_ptr<CheckpointDraft>& draft) {
    const auto then = [this, save, draft] {
      draft->commit();
      finish(save);
    };
    // Without the monitor the logs are lost, but the weights can still be kept.
    self_->request(cast_.monitor, caf::infinite, Flush{})
        .then([then](Done) { then(); }, [then](const caf::error&) { then(); });
  }

  void finish(const Save& save) {
    const Checkpoint checkpoint = checkpoint_of(config().run.dir, save.state.position.step);
    self_->send(cast_.tracker, Withdraw{Channel::disk, checkpoint.step});
    // The folder that a resume started from may have been removed just now.
    text_folder_ = checkpoint.text_folder();
    event("checkpoint", checkpoint.step);
    pulse();
    if (save.write_final) checkpoint.export_to(fs::path(config().run.dir) / "final", &config());
    self_->send(cast_.coordinator, Saved{checkpoint.step});
  }

  EngineActor engine_;
  fs::path text_folder_;
  /// Empty unless the run keeps the model that it began with.
  TensorSources original_;
};

}  // namespace

WriterActor spawn_checkpoint_writer(caf::actor_system& system, const Cast& cast, const Engine& engine,
                                    TensorSources original) {
  return spawn_role<WriterRole>(system, cast, "checkpoint_writer", 0, engine.actor, std::move(original));
}

}  // namespace troupe
