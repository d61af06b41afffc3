#pragma once

#include <atomic>
#include <optional>

#include <troupe/actors/topology.hpp>
#include <troupe/engine/cluster/placement.hpp>

namespace troupe {

struct Control::Wishes {
  static Control control_of(std::shared_ptr<Wishes> wishes) { return Control(std::move(wishes)); }

  std::atomic<int> rollout_workers = 0;
  std::atomic<bool> stop = false;
};

struct JobOptions {
  RewardFunction reward;
  bool allow_changes = false, show_progress = false, stop_on_signals = false;
  /// Without one, trainers and rollout workers run in this process too.
  std::optional<Placement> placement;
  /// Scores the held-out prompts of a run of no steps, and saves nothing.
  bool evaluates = false;
  std::vector<OwnTool> tools;
  OwnParts own;
  std::vector<Listener> listeners;
};

/// Runs process 0 of a job, as Topology::run describes.
RunResult run_job(RunConfig config, const JobOptions& options);

}  // namespace troupe
