#include <stdexcept>

#include <caf/actor_system.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <troupe/actors/typed_roles.hpp>

namespace troupe {
namespace {

/// A worker's line to its actor.
template <class Actor>
class Line {
 public:
  Line(const Spawn<Actor>& spawn, const Worker& worker) : self_(*worker.system), actor_(spawn(worker)) {
    if (!actor_) throw Error("its function has spawned no actor");
    if (actor_.node() != self_->node() ||
        caf::actor_cast<caf::abstract_actor*>(actor_)->getf(caf::abstract_actor::is_detached_flag))
      return;
    caf::anon_send_exit(actor_, caf::exit_reason::user_shutdown);
    throw Error("its actor has no thread of its own, and would hold up the others. Spawn it with spawn<caf::detached>");
  }
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line() { caf::anon_send_exit(actor_, caf::exit_reason::user_shutdown); }

  /// Sends a request and waits for the answer. The coordinator keeps the deadline.
  void ask(auto on_answer, auto... message) const {
    self_->request(actor_, caf::infinite, std::move(message)...).receive(on_answer, [this](const caf::error& error) {
      throw std::runtime_error("its actor has failed: " + self_->system().render(error));
    });
  }

 private:
  caf::scoped_actor self_;
  Actor actor_;
};

class ActorSource final : public Source {
 public:
  ActorSource(const Spawn<SourceActor>& spawn, const Worker& worker) : line_(spawn, worker) {}

  Pick next(std::int64_t index) override {
    Pick pick;
    line_.ask([&](Pick& answer) { pick = std::move(answer); }, NextPick{index});
    return pick;
  }

  void observe(const TaskResult& result) override {
    line_.ask([] {}, result);
  }

  std::string save() const override {
    std::string bytes;
    line_.ask([&](SavedSource& answer) { bytes = std::move(answer.bytes); }, SaveSource{});
    return bytes;
  }

  void restore(std::string_view saved) override {
    line_.ask([] {}, SavedSource{std::string(saved)});
  }

 private:
  Line<SourceActor> line_;
};

}  // namespace

SourceFactory source_actor(Spawn<SourceActor> spawn) {
  return [spawn = std::move(spawn)](const Worker& worker) { return std::make_unique<ActorSource>(spawn, worker); };
}

StageFunction stage_actor(Spawn<StageActor> spawn) {
  return [spawn = std::move(spawn), line = std::shared_ptr<Line<StageActor>>()](Group& group,
                                                                                const Worker& worker) mutable {
    if (!line) line = std::make_shared<Line<StageActor>>(spawn, worker);
    line->ask([&](Group& answer) { group = std::move(answer); }, std::exchange(group, {}));
  };
}

RoleFunction listener_actor(Spawn<ListenerActor> spawn) {
  return [spawn = std::move(spawn), line = std::shared_ptr<Line<ListenerActor>>()](
             const RunEvent& event, const Control& control, const Worker& worker) mutable {
    if (!line) line = std::make_shared<Line<ListenerActor>>(spawn, worker);
    line->ask([] {}, event, control);
  };
}

}  // namespace troupe
