#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace troupe {

/// One of the processes that srun, mpirun, torchrun or a training operator of Kubernetes has started.
struct SchedulerTask {
  /// The job's name is the same in all of its tasks, and in no other job.
  std::string job;
  /// Under srun, the index counts host by host, however the tasks were distributed.
  std::int64_t index = 0, count = 0;
  bool several_hosts = false;
  /// The hosts are abbreviated as Slurm does it, and are empty under mpirun.
  std::string hosts;
  /// This is the task's number among those of its host.
  std::int64_t local_index = 0;
  /// This counts the tasks of its host.
  std::int64_t local_count = 1;
  /// These are MASTER_ADDR and MASTER_PORT. Without them, the tasks find task 0 through the run folder.
  std::string master;
  std::int64_t master_port = 0;
};

/// Reads this process's task from its environment. Returns nothing if no scheduler has started it. Throws InputError.
std::optional<SchedulerTask> this_task();

}  // namespace troupe
