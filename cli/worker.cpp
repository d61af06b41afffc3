#include "commands.hpp"
#include <troupe/actors/job.hpp>
#include <troupe/actors/worker.hpp>
#include <troupe/engine/cluster/keeper.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/error.hpp>

namespace troupe::cli {

int worker(const WorkerArguments& arguments) {
  if (arguments.invitation == "-") return run_worker({}, Invitation::from_stdin());
  if (!arguments.invitation.empty()) return run_worker({}, Invitation::from_file(arguments.invitation));

  // The job needs to know what the file leaves open.
  const RunConfig given = read_run_file(arguments.file, arguments.overrides), config = completed(given);
  if (const std::optional<SchedulerTask> task = this_task()) {
    const Placement placement = place_on_tasks(config, *task);
    if (task->index > 0) return keep_worker(config, *task, placement.place_of(*task));
    return conclude(config, run_job(given, {.allow_changes = arguments.allow_changes,
                                            .show_progress = true,
                                            .stop_on_signals = true,
                                            .placement = placement}));
  }
  if (!fs::exists(invitation_path(config.run.dir))) {
    throw InputError(
        "no job of several processes is running in {}. Start one with troupe launch, or run this command through srun, "
        "mpirun or torchrun",
        config.run.dir);
  }
  return run_worker({}, Invitation::from_file(invitation_path(config.run.dir)));
}

}  // namespace troupe::cli
