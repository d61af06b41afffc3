// Consumes: some bytes from each rank of a group; each role's report on its GPU.
// Produces: all those bytes, for each rank, so that the ranks can connect; for each sampler, its share of its GPU.
// Waits for: the last rank, and the last report. The ranks wait with a deadline.

#include <map>

#include <caf/scoped_actor.hpp>

#include <troupe/actors/role_actor.hpp>

namespace troupe {
namespace {

class RendezvousRole : public RoleActor<RendezvousActor> {
 public:
  explicit RendezvousRole(RoleActor role) : RoleActor(std::move(role)), census_(config()) {}

  Behavior start() {
    // The contribution of a rank that is lost must not complete the group of its successors.
    self_->set_down_handler([this](const caf::down_msg& down) {
      for (auto& [name, parts] : groups_)
        std::erase_if(parts, [&](const auto& part) { return part.second.asker.address() == down.source; });
    });
    return {
        [this](Gather& gather) { add(std::move(gather)); },
        [this](const GpuReport& report) {
          census_.add(report);
          answer_samplers();
        },
        [this](AskShare& question) {
          auto promise = self_->make_response_promise<GpuShare>();
          askers_.emplace_back(std::move(question.own), promise);
          answer_samplers();
          return promise;
        },
    };
  }

 private:
  void add(Gather gather) {
    auto& parts = groups_[gather.group];
    self_->monitor(sender<caf::actor>());
    parts[gather.rank] = {sender<caf::actor>(), std::move(gather.bytes)};
    if (std::ssize(parts) < gather.size) return;
    Gathered all;
    for (auto& [from, part] : parts) all.by_rank.push_back(std::move(part.bytes));
    for (const auto& [from, part] : std::exchange(parts, {})) self_->anon_send(part.asker, all);
  }

  void answer_samplers() {
    for (; !askers_.empty(); askers_.pop_back()) {
      const std::optional<GpuShare> share = census_.share_of(askers_.back().first);
      if (!share) return;
      askers_.back().second.deliver(*share);
    }
  }

  struct Part {
    caf::actor asker;
    std::string bytes;
  };

  std::map<std::string, std::map<std::int64_t, Part>> groups_;
  GpuCensus census_;
  std::vector<std::pair<GpuReport, caf::typed_response_promise<GpuShare>>> askers_;
};

}  // namespace

RendezvousActor spawn_rendezvous(caf::actor_system& system, const RoleContext& context) {
  return spawn_role<RendezvousRole>(system, context, "rendezvous", 0);
}

std::vector<std::string> gather_at_rendezvous(caf::actor_system& system, const RoleContext& context,
                                              const Gather& own) {
  const double seconds = context.process->setup->config.cluster.join_seconds, deadline = steady_seconds() + seconds;
  const caf::scoped_actor self(system);
  self->send(context.rendezvous, own);
  std::vector<std::string> all;
  while (all.empty()) {
    if (context.process->halting.stop_requested()) throw Halted();
    if (steady_seconds() > deadline) throw PeerError("the other ranks did not meet it within {} s", seconds);
    self->receive([&](Gathered& gathered) { all = std::move(gathered.by_rank); },
                  caf::after(timespan_of(0.05)) >> [] {});
  }
  return all;
}

}  // namespace troupe
