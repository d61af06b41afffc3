#pragma once

#include <atomic>
#include <optional>

#include <troupe/actors/topology.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/memory/fit.hpp>

namespace troupe {

struct Control::Wishes {
  static Control control_of(std::shared_ptr<Wishes> wishes) { return Control(std::move(wishes)); }

  std::atomic<int> rollout_workers = 0;
  std::atomic<bool> stop = false;
};

struct JobOptions {
  RewardFunction reward;
  bool allow_changes = false, show_progress = false, stop_on_signals = false;
  /// Without a placement, all workers run in this process too.
  std::optional<Placement> placement;
  /// If this is set, the job scores the held-out prompts of a run of no steps, and saves nothing.
  bool evaluates = false;
  std::vector<OwnTool> tools;
  OwnParts own;
  std::vector<Listener> listeners;
  /// These hold the code of the roles that the config's composition lists.
  std::vector<Role> roles;
};

/// Runs process 0 of a job, as Topology::run describes.
RunResult run_job(RunConfig config, const JobOptions& options);

/// Fills in what the program's own hooks leave open, and throws InputError where they do not go with the config.
void fit_own_parts(RunConfig& config, const OwnParts& own);

/// Checks a job without running it, and says what it would do. `supervised` is whether it would start processes.
std::string check_job(RunConfig given, const JobOptions& options, Hardware hardware, bool supervised);

}  // namespace troupe
