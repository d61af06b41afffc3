// Consumes: the announcements of sources, and the questions of receivers.
// Produces: for each question, the holder to read from; word of engines that have ended.
// Waits for: a newer version, which the coordinator's watch covers.

#include <map>

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

class TrackerRole : public Role<TrackerActor> {
 public:
  explicit TrackerRole(Role role) : Role(std::move(role)) {}

  Behavior start() {
    self_->set_down_handler([this](const caf::down_msg& down) { forget(down.source); });
    return {
        [this](Announce& announce, const caf::actor& engine) {
          meet(announce.source.name, caf::actor_cast<EngineActor>(engine));
          Routes& routes = channels_[announce.manifest.channel];
          const Withdraw before{routes.manifest().channel, routes.manifest().version};
          const std::vector<std::string> sources = routes.sources();
          answer(routes, routes.announce(std::move(announce.manifest), std::move(announce.source), announce.index,
                                         announce.count));
          // This closes the loader's files. They may be a checkpoint that is removed later on.
          if (!sources.empty() && sources != routes.sources()) tell(sources.front(), before);
        },
        [this](const Seek& seek) {
          meet(seek.receiver.name, sender<EngineActor>());
          Routes& routes = channels_[seek.channel];
          answer(routes, routes.seek(seek));
        },
        [this](const Whole& whole) { channels_[whole.channel].whole(whole.receiver, whole.version); },
        [this](Withdraw withdraw) {
          for (const std::string& holder : channels_[withdraw.channel].holders()) tell(holder, withdraw);
        },
    };
  }

 private:
  void meet(const std::string& name, const EngineActor& engine) {
    if (engine && engines_.emplace(name, engine).second) self_->monitor(engine);
  }

  void tell(const std::string& name, const auto&... message) {
    if (const auto found = engines_.find(name); found != engines_.end()) self_->send(found->second, message...);
  }

  void answer(const Routes& routes, const std::vector<Routes::Route>& answers) {
    for (const auto& [receiver, holders, is_source] : answers) {
      std::vector<caf::actor> handles;
      for (const std::string& holder : holders) {
        const auto found = engines_.find(holder);
        handles.push_back(found == engines_.end() ? caf::actor() : caf::actor_cast<caf::actor>(found->second));
      }
      tell(receiver, Route{routes.manifest(), holders, is_source}, handles);
    }
  }

  void forget(const caf::actor_addr& ended) {
    const auto found = std::ranges::find(engines_, ended, [](const auto& engine) { return engine.second.address(); });
    if (found == engines_.end()) return;
    const Gone gone{found->first};
    engines_.erase(found);
    for (auto& [channel, routes] : channels_) routes.remove(gone.peer);
    for (const auto& [name, engine] : engines_) self_->send(engine, gone);
  }

  std::map<Channel, Routes> channels_;
  std::map<std::string, EngineActor> engines_;
};

}  // namespace

TrackerActor spawn_tracker(caf::actor_system& system, const Cast& cast) {
  return spawn_role<TrackerRole>(system, cast, "tracker", 0);
}

}  // namespace troupe
