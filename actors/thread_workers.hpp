#pragma once

#include <map>

#include <troupe/actors/context.hpp>
#include <troupe/engine/cluster/restarts.hpp>

namespace troupe {

/// The workers that are threads of process 0. It replaces those that the table of roles allows it to, and outlives any
/// coordinator, so that their restarts are counted over the whole job.
class ThreadWorkers {
 public:
  /// `system` and `own_roles` must outlive this object.
  ThreadWorkers(caf::actor_system& system, const std::vector<Role>& own_roles)
      : system_(system), own_roles_(own_roles) {}

  void start(const RoleContext& context, const Place& place);
  bool has(const Failed& failed) const { return workers_.contains({failed.role, failed.rank}); }
  /// Replaces a worker that has failed. If its restarts are used up, the coordinator gets the failure that ends the
  /// job. A thread that hangs is left to itself.
  void replace(const RoleContext& context, const Failed& failed);
  void end_all();

 private:
  struct Thread {
    Place place;
    std::int64_t incarnation = 0;
    Restarts restarts;
    std::vector<caf::actor> actors;
  };

  static void end(Thread& thread);

  caf::actor_system& system_;
  const std::vector<Role>& own_roles_;
  std::map<std::pair<std::string, std::int64_t>, Thread> workers_;
};

}  // namespace troupe
