#pragma once

#include <map>
#include <optional>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// The groups that each worker of one role holds, from which follows who gets the next.
class WorkerLoads {
 public:
  void add(std::int64_t rank) { loads_.try_emplace(rank); }
  /// Removes a worker. Returns false if there was no such worker.
  bool remove(std::int64_t rank) { return loads_.erase(rank) > 0; }
  /// `change` is 1 when the worker gets the task's group, and -1 when it no longer has it.
  void count(std::int64_t rank, const Task& task, int change);

  /// Returns the least busy worker, unless all hold `most` groups.
  std::optional<std::int64_t> idlest(std::int64_t most) const;
  /// Returns the least busy sampler that suits the task, other than `avoid` if there is another. With `apart`, tasks
  /// that need different versions go to different samplers.
  std::optional<std::int64_t> sampler_for(const Task& task, const RunConfig& config, bool apart,
                                          std::optional<std::int64_t> avoid) const;

 private:
  struct Load {
    std::int64_t all = 0, held_out = 0;
  };

  std::map<std::int64_t, Load> loads_;
};

}  // namespace troupe
