// Consumes: some bytes from each trainer rank of a group.
// Produces: all of them, for each rank, so that the ranks can connect to each other.
// Waits for: the last rank; the others do, with a deadline.

#include <map>

#include <caf/scoped_actor.hpp>

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

class RendezvousRole : public Role<RendezvousActor> {
 public:
  explicit RendezvousRole(Role role) : Role(std::move(role)) {}

  Behavior start() {
    return {[this](Gather& gather) {
      auto& parts = groups_[gather.group];
      parts[gather.rank] = {sender<caf::actor>(), std::move(gather.bytes)};
      if (std::ssize(parts) < gather.size) return;
      Gathered all;
      for (auto& [from, part] : parts) all.by_rank.push_back(std::move(part.bytes));
      for (const auto& [from, part] : std::exchange(parts, {})) self_->anon_send(part.asker, all);
    }};
  }

 private:
  struct Part {
    caf::actor asker;
    std::string bytes;
  };

  std::map<std::string, std::map<std::int64_t, Part>> groups_;
};

}  // namespace

RendezvousActor spawn_rendezvous(caf::actor_system& system, const Cast& cast) {
  return spawn_role<RendezvousRole>(system, cast, "rendezvous", 0);
}

std::vector<std::string> gather_at_rendezvous(caf::actor_system& system, const Cast& cast, const Gather& own) {
  const double seconds = cast.process->setup->config.cluster.join_seconds, deadline = steady_seconds() + seconds;
  const caf::scoped_actor self(system);
  self->send(cast.rendezvous, own);
  std::vector<std::string> all;
  while (all.empty()) {
    if (cast.process->halting.stop_requested()) throw Halted();
    if (steady_seconds() > deadline) throw PeerError("the other ranks did not meet it within {} s", seconds);
    self->receive([&](Gathered& gathered) { all = std::move(gathered.by_rank); },
                  caf::after(timespan_of(0.05)) >> [] {});
  }
  return all;
}

}  // namespace troupe
