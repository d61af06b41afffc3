#pragma once

#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/engine/cluster/scheduler_task.hpp>

namespace troupe {

struct RunConfig;

/// Returns the invitation that all tasks under a MASTER_ADDR work out alike, without a folder in common. Its address is
/// empty while that name does not resolve. Throws InputError for a secret or a port that will not do.
Invitation agreed_invitation(const RunConfig& config, const SchedulerTask& task);

}  // namespace troupe
