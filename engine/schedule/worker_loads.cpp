#include <algorithm>
#include <limits>

#include <troupe/engine/schedule/worker_loads.hpp>
#include <troupe/io/arithmetic.hpp>

namespace troupe {
namespace {

/// A lane is `width` workers in a row, which may wrap around.
struct Lane {
  std::int64_t start, width;
};

/// A deterministic step holds its workers at one version until its longest sample ends. So the versions that are
/// sampled at the same time get different workers, in rotation.
Lane lane_of(const Task& task, const RunConfig& config, std::int64_t workers) {
  const std::int64_t every = config.sync.every_steps, lanes = config.sync.max_staleness.value_or(0) / every;
  if (!config.run.deterministic || lanes < 2) return {0, workers};
  const std::int64_t width = divide_up(workers, lanes);
  return {task.min_version / every * width % workers, width};
}

}  // namespace

void WorkerLoads::count(std::int64_t rank, const Task& task, int change) {
  Load& load = loads_.at(rank);
  load.all += change;
  if (task.held_out) load.held_out += change;
}

std::optional<std::int64_t> WorkerLoads::idlest(std::int64_t most) const {
  const auto least = std::ranges::min_element(loads_, {}, [](const auto& worker) { return worker.second.all; });
  return least != loads_.end() && least->second.all < most ? std::optional(least->first) : std::nullopt;
}

std::optional<std::int64_t> WorkerLoads::sampler_for(const Task& task, const RunConfig& config, bool apart,
                                                     std::optional<std::int64_t> avoid) const {
  if (loads_.empty()) return std::nullopt;
  // A pass holds its workers at one version, so it gets half of them, and training goes on with the others.
  const std::int64_t workers = std::ssize(loads_);
  const std::int64_t first_for_passes = std::next(loads_.begin(), task.held_out ? workers / 2 : 0)->first;
  const auto [start, width] = apart && !task.held_out ? lane_of(task, config, workers) : Lane{0, workers};
  std::tuple best(true, true, true, std::numeric_limits<std::int64_t>::max(), std::int64_t{0});
  std::int64_t from_start = (workers - start) % workers;
  for (const auto& [worker, load] : loads_) {
    const bool suits = task.held_out ? worker >= first_for_passes : load.held_out == 0;
    best = std::min(best, std::tuple(worker == avoid, apart && !suits, from_start >= width, load.all, worker));
    if (++from_start == workers) from_start = 0;
  }
  return std::get<4>(best);
}

}  // namespace troupe
