#include <algorithm>
#include <charconv>

#include <troupe/engine/cluster/task.hpp>
#include <troupe/io/arithmetic.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>

namespace troupe {
namespace {

std::int64_t number(const char* name) {
  const std::string text = environment(name);
  std::int64_t value = -1;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0) {
    throw InputError("{} is \"{}\", but must be a count. Start this with srun or mpirun, or use troupe launch", name,
                     text);
  }
  return value;
}

/// The first of them that is set, or else `otherwise`.
std::int64_t number(std::initializer_list<const char*> names, std::int64_t otherwise) {
  for (const char* name : names) {
    if (!environment(name).empty()) return number(name);
  }
  return otherwise;
}

}  // namespace

std::optional<Task> this_task() {
  // First, because mpirun in a Slurm job has Slurm's variables too.
  if (!environment("OMPI_COMM_WORLD_RANK").empty()) {
    const std::int64_t count = number("OMPI_COMM_WORLD_SIZE"),
                       local_count = number({"OMPI_COMM_WORLD_LOCAL_SIZE"}, count);
    return Task{"mpirun " + environment("PMIX_NAMESPACE"),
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
    return std::nullopt;
  }
  const std::int64_t count = number({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, 1);
  const std::int64_t hosts = std::max<std::int64_t>(1, number({"SLURM_STEP_NUM_NODES", "SLURM_NNODES"}, 1));
  return Task{fmt::format("srun {}.{} {}", environment("SLURM_JOB_ID"), environment("SLURM_STEP_ID"),
                          number({"SLURM_RESTART_COUNT"}, 0)),
              number("SLURM_PROCID"),
              count,
              hosts > 1,
              environment("SLURM_STEP_NODELIST"),
              number({"SLURM_LOCALID"}, 0),
              divide_up(count, hosts)};
}

}  // namespace troupe
