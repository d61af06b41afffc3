#pragma once

#include <troupe/engine/cluster/placement.hpp>

namespace troupe {

/// Keeps a `troupe worker` in its place until the job is over, since the scheduler would not start another. Each of a
/// scheduler's tasks but task 0 does this. Returns the exit status, or throws.
///
/// Process 0 counts the restarts, and ends the job once they are used up. A stop signal is passed on.
int keep_worker(const RunConfig& config, const SchedulerTask& task, const Place& place);

}  // namespace troupe
