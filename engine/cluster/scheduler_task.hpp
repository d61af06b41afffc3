#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace troupe {

/// One of the processes that srun, mpirun, torchrun or a training operator of Kubernetes has started.
struct SchedulerTask {
  /// The same in all of them, and in no other job.
  std::string job;
  /// Under srun, the index counts host by host, however the tasks were distributed.
  std::int64_t index = 0, count = 0;
  bool several_hosts = false;
  /// They are abbreviated as Slurm does it, and empty under mpirun.
  std::string hosts;
  /// Its number among the tasks of its host.
  std::int64_t local_index = 0;
  /// The tasks of its host.
  std::int64_t local_count = 1;
  /// These are MASTER_ADDR and MASTER_PORT. Without them, the tasks find task 0 through the run folder.
  std::string master;
  std::int64_t master_port = 0;
};

/// Reads this process's task from its environment. Returns nothing if no scheduler has started it. Throws InputError.
std::optional<SchedulerTask> this_task();

}  // namespace troupe
