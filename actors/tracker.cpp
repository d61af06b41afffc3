// Consumes: the announcements of sources, the questions of receivers, and which versions are to stay on offer.
// Produces: for each question, the holder to read from; word of versions that are withdrawn and engines that have
// ended. Waits for: the version that is asked for, which the coordinator's watch covers.

#include <map>

#include <troupe/actors/role_actor.hpp>

namespace troupe {
namespace {

class TrackerRole : public RoleActor<TrackerActor> {
 public:
  explicit TrackerRole(RoleActor role)
      : RoleActor(std::move(role)), tracker_(std::bind_front(&TrackerRole::tell, this)) {}

  Behavior start() {
    self_->set_down_handler([this](const caf::down_msg& down) { forget(down.source); });
    return {
        [this](Announce& announce, const caf::actor& engine) {
          meet(announce.source.name, engine);
          tracker_.handle(std::move(announce));
        },
        [this](Seek& seek) {
          meet(seek.receiver.name, sender<caf::actor>());
          tracker_.handle(std::move(seek));
        },
        [this](const Whole& whole) { tracker_.handle(whole); },
        [this](const Retain& retain) { tracker_.handle(retain); },
    };
  }

 private:
  void meet(const std::string& name, const caf::actor& engine) {
    if (engines_.emplace(name, engine).second) self_->monitor(engine);
  }

  void tell(const std::string& name, std::variant<Route, Withdraw, Gone> message) {
    const auto engine = caf::actor_cast<EngineActor>(engines_.at(name));
    if (const auto* withdraw = std::get_if<Withdraw>(&message)) return self_->send(engine, *withdraw);
    if (const auto* gone = std::get_if<Gone>(&message)) return self_->send(engine, *gone);
    auto& route = std::get<Route>(message);
    std::vector<caf::actor> handles;
    for (const std::string& holder : route.holders) {
      if (route.lost.empty()) handles.push_back(engines_.at(holder));
    }
    self_->send(engine, std::move(route), std::move(handles));
  }

  void forget(const caf::actor_addr& ended) {
    const auto found = std::ranges::find(engines_, ended, [](const auto& engine) { return engine.second.address(); });
    if (found != engines_.end()) tracker_.handle(Gone{engines_.extract(found).key()});
  }

  Tracker tracker_;
  std::map<std::string, caf::actor> engines_;
};

}  // namespace

TrackerActor spawn_tracker(caf::actor_system& system, const RoleContext& context) {
  return spawn_role<TrackerRole>(system, context, "tracker", 0);
}

}  // namespace troupe
