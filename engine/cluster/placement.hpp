#pragma once

#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/cluster/scheduler_task.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/io/host.hpp>

namespace troupe {

/// What one worker does, and where.
struct Place {
  std::string role = sampler_role;
  /// The rank is below 0 for a rollout worker that joins a running job, which then gives it one.
  std::int64_t rank = -1;
  /// It is spelled as in cluster.hosts, and is empty for this host and where a scheduler decides.
  std::string host;
  /// `slot` says which device of its host the worker has. Only the launcher knows how many `slots` it fills there, so
  /// elsewhere that is 0.
  std::size_t slot = 0, slots = 0;

  std::string name() const;
};

/// Returns the workers of a job in one process, in the order of RoleTable::by_device(). The reward has no place, since
/// the coordinator starts it.
std::vector<Place> places_of(const RunConfig& config);

/// A job's processes beside process 0.
struct Placement {
  std::vector<Place> places;
  /// Process 0 starts this many itself, from the first. The rest are a scheduler's tasks.
  std::size_t launched = 0;
  bool several_hosts = false;
  std::optional<SchedulerTask> task;
  /// With cluster.colocate, so many trainers and so many samplers are to be paired. They are the first places.
  std::int64_t paired_trainers = 0, paired_samplers = 0;
  /// These workers are threads of process 0.
  std::vector<Place> threads;

  /// Returns the place of a task's worker. Roles fill the hosts in turn, and with cluster.colocate each host has both.
  /// Throws InputError if the tasks of a host cannot be paired.
  Place place_of(const SchedulerTask& other) const;
};

/// Places the workers of `troupe launch`. Neighbouring ranks share a host, and with cluster.colocate trainer n and
/// sampler n a device. Throws InputError if they do not fit.
Placement place_on_hosts(const RunConfig& config);

/// Places the workers under a scheduler, which starts a task for each place, or one more. Task 0 is process 0, and
/// without the extra task it starts trainer 0 beside itself. Throws InputError for any other count.
Placement place_on_tasks(const RunConfig& config, const SchedulerTask& task);

/// Whether the launcher starts a process there without ssh.
bool is_this_host(const std::string& host);

/// Returns the address of a host in cluster.hosts, unless only ssh knows it.
std::optional<std::string> address_of(const std::string& host);

/// Returns a slot's cores. Whole NUMA nodes are dealt evenly to a host's slots. Slots that get the same cores share
/// them as roles in one process do.
Cores cores_of_slot(const std::vector<Cores>& nodes, std::size_t slot, std::size_t slots);

/// Returns a line for each host, with those that get nothing.
std::string describe_placement(const RunConfig& config, const Placement& placement);

}  // namespace troupe
