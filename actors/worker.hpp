#pragma once

#include <functional>

#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/engine/cluster/placement.hpp>

namespace troupe {

struct WorkerOptions {
  Place place;
  /// Asked again before each try. It throws PeerError while there is none.
  std::function<Invitation()> invitation;
  /// How long to go on trying, after a few tries.
  double patience_seconds = 0;
};

/// Joins a job as a trainer or a rollout worker, and works until the job is over. Returns the exit status, or throws.
/// Either way the process must then end at once: its roles are not wound down.
///
/// A stop signal makes the whole job save and stop. A rollout worker that joined without a rank only leaves.
int run_worker(const WorkerOptions& options);

}  // namespace troupe
