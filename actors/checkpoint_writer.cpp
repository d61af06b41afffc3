// A receiver like any other, whose sink is a set of files. So only process 0 needs the run folder.
// Consumes: the tensors that the trainers publish for the disk, and any older versions; one checkpoint at a time.
// Produces: checkpoints/step_N and final/.
// Waits for: its engine; for the logs to reach the disk, so that no checkpoint is ahead of them; then for the disk.

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/checkpoint/checkpoint_draft.hpp>

namespace troupe {
namespace {

class WriterRole : public RoleActor<WriterActor> {
 public:
  WriterRole(RoleActor role, EngineActor engine, Provenance provenance)
      : RoleActor(std::move(role)), engine_(std::move(engine)), provenance_(std::move(provenance)) {}

  Behavior start() {
    use_threads(1);
    event("start");
    // Nothing that happens to the model's folder later on must keep a checkpoint from being saved.
    provenance_.settings.carried = in_memory(std::move(provenance_.settings.carried));
    return {[this](const Save& save) {
      forget_old_versions(save.state);
      const std::int64_t step = save.state.position.step;
      doing("save", step);
      if (fs::exists(checkpoint_of(config().run.dir, step).folder)) return finish(save);
      // This is not done at the start, where reading the whole model would hold up the first token.
      if (provenance_.model_checksums.empty()) provenance_.model_checksums = checksums_of_model(config().model.path);
      const auto draft = std::make_shared<CheckpointDraft>(config(), save.state, setup().model.spec, provenance_);
      pull(Channel::disk, step, {std::bind_front(&CheckpointDraft::store, draft)},
           [this, save, draft] { pull_base(save, draft); });
    }};
  }

 private:
  /// Closes the files of the versions that no checkpoint needs any more.
  void forget_old_versions(const CheckpointState& state) {
    const std::vector<std::int64_t> needed = state.stored_versions();
    std::erase_if(provenance_.versions_on_disk, [&](const auto& offered) {
      return offered.first != state.position.step && std::ranges::count(needed, offered.first) == 0;
    });
  }

  void pull(Channel channel, std::int64_t version, Sink sink, const std::function<void()>& then) {
    const std::int64_t ticket = process().sinks.put(std::make_shared<Sink>(std::move(sink)));
    self_->request(engine_, caf::infinite, Pull{channel, version - 1, /*oldest=*/true}, ticket)
        .then(
            [version, then](Pulled pulled) {
              ensure(pulled.version == version, "a version stays on offer until it is saved");
              then();
            },
            ignore_error());
  }

  void pull_base(const Save& save, const std::shared_ptr<CheckpointDraft>& draft) {
    if (!draft->needs_base()) return pull_older(save, draft, 0);
    pull(Channel::base, save.state.position.step, {std::bind_front(&CheckpointDraft::store_base, draft)},
         [this, save, draft] { pull_older(save, draft, 0); });
  }

  void pull_older(const Save& save, const std::shared_ptr<CheckpointDraft>& draft, std::size_t index) {
    const std::vector<std::int64_t>& versions = draft->missing_versions();
    if (index == versions.size()) return commit(save, draft);
    pull(Channel::sampler, versions[index],
         {.store = std::bind_front(&CheckpointDraft::store_older, draft),
          .prepare = std::bind_front(&CheckpointDraft::begin_older, draft, versions[index])},
         [this, save, draft, index] { pull_older(save, draft, index + 1); });
  }

  void commit(const Save& save, const std::shared_ptr<CheckpointDraft>& draft) {
    const auto then = [this, save, draft] {
      draft->commit(save.spared);
      finish(save);
    };
    // Without the monitor the logs are lost, but the weights can still be kept.
    self_->request(context_.monitor, caf::infinite, Flush{})
        .then([then](Done) { then(); }, [then](const caf::error&) { then(); });
  }

  void finish(const Save& save) {
    const Checkpoint checkpoint = checkpoint_of(config().run.dir, save.state.position.step);
    for (const Channel channel : {Channel::disk, Channel::base})
      self_->send(context_.tracker, Retain{channel, checkpoint.step + 1});
    event("checkpoint", checkpoint.step);
    pulse();
    if (save.write_final) checkpoint.export_to(fs::path(config().run.dir) / "final", config().checkpoint.final_dtype);
    waiting();
    self_->send(context_.coordinator, Saved{save.id});
  }

  EngineActor engine_;
  Provenance provenance_;
};

}  // namespace

WriterActor spawn_checkpoint_writer(caf::actor_system& system, const RoleContext& context, const Engine& engine,
                                    Provenance provenance) {
  return spawn_role<WriterRole>(system, context, "checkpoint_writer", 0, engine.actor, std::move(provenance));
}

}  // namespace troupe
