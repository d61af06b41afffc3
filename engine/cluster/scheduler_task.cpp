#include <algorithm>
#include <charconv>
#include <sstream>

#include <troupe/engine/cluster/scheduler_task.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>

namespace troupe {
namespace {

std::int64_t number(const char* name) {
  const std::string text = environment(name);
  std::int64_t value = -1;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) {
    throw InputError(
        "{} is \"{}\", but must be a count. Start this with srun, mpirun or torchrun, or use troupe launch", name,
        text);
  }
  return value;
}

/// Returns the first of them that is set, or else `otherwise`.
std::int64_t number(std::initializer_list<const char*> names, std::int64_t otherwise) {
  for (const char* name : names) {
    if (!environment(name).empty()) return number(name);
  }
  return otherwise;
}

/// Returns the tasks of the hosts before this one, and its own. `counts` is as in "16(x2),15".
std::pair<std::int64_t, std::int64_t> tasks_up_to(const std::string& counts, std::int64_t host) {
  std::istringstream list(counts);
  std::int64_t before = 0;
  for (std::string entry; std::getline(list, entry, ',');) {
    const std::size_t times = entry.find("(x");
    const std::int64_t tasks = std::strtoll(entry.c_str(), nullptr, 10);
    const std::int64_t hosts = times == std::string::npos ? 1 : std::strtoll(&entry[times + 2], nullptr, 10);
    if (host < hosts) return {before + host * tasks, tasks};
    before += hosts * tasks;
    host -= hosts;
  }
  throw InputError("SLURM_STEP_TASKS_PER_NODE is \"{}\", which has no count for this host", counts);
}

std::optional<SchedulerTask> torch_task() {
  const std::string master = environment("MASTER_ADDR");
  if (environment("RANK").empty() || master.empty()) return std::nullopt;
  const std::int64_t count = number("WORLD_SIZE"), local_count = number({"LOCAL_WORLD_SIZE"}, 1);
  return SchedulerTask{.job = "torchrun",
                       .index = number("RANK"),
                       .count = count,
                       .several_hosts = local_count < count,
                       .local_index = number({"LOCAL_RANK"}, 0),
                       .local_count = local_count,
                       .master = master,
                       .master_port = number({"MASTER_PORT"}, 29500)};
}

}  // namespace

std::optional<SchedulerTask> this_task() {
  // torchrun and mpirun come first, because in a Slurm job they have Slurm's variables too.
  if (!environment("TORCHELASTIC_RUN_ID").empty()) return torch_task();
  if (!environment("OMPI_COMM_WORLD_RANK").empty()) {
    const std::int64_t count = number("OMPI_COMM_WORLD_SIZE"),
                       local_count = number({"OMPI_COMM_WORLD_LOCAL_SIZE"}, count);
    return SchedulerTask{"mpirun " + environment("PMIX_NAMESPACE"),
                         number("OMPI_COMM_WORLD_RANK"),
                         count,
                         local_count < count,
                         "",
                         number({"OMPI_COMM_WORLD_LOCAL_RANK"}, 0),
                         local_count};
  }
  // A batch script has a rank but no step, and salloc's shell a step from this reserved number up.
  constexpr std::int64_t special_steps = 0xFFFFFFF0;
  if (environment("SLURM_PROCID").empty() || number({"SLURM_STEP_ID"}, special_steps) >= special_steps) {
    return torch_task();
  }
  const std::int64_t count = number({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, 1);
  SchedulerTask task{fmt::format("srun {}.{} {}", environment("SLURM_JOB_ID"), environment("SLURM_STEP_ID"),
                                 number({"SLURM_RESTART_COUNT"}, 0)),
                     number("SLURM_PROCID"), count, number({"SLURM_STEP_NUM_NODES", "SLURM_NNODES"}, 1) > 1,
                     environment("SLURM_STEP_NODELIST")};
  task.local_index = number({"SLURM_LOCALID"}, task.index);
  task.local_count = count;
  if (const std::string counts = environment("SLURM_STEP_TASKS_PER_NODE"); !counts.empty()) {
    const auto [before, own] = tasks_up_to(counts, number({"SLURM_NODEID"}, 0));
    task.index = before + task.local_index;
    task.local_count = own;
  }
  return task;
}

}  // namespace troupe
