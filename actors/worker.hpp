#pragma once

#include <troupe/actors/role.hpp>
#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/own_parts.hpp>

namespace troupe {

/// Joins a job as a worker, and works until it is dismissed. Returns the exit status, or throws.
/// Either way the process must then end at once: its roles are not wound down.
///
/// A stop signal makes the whole job save and stop. A rollout worker that joined without a rank only leaves.
int run_worker(const Place& place, const Invitation& invitation, LossFunction own_loss = {},
               std::vector<Role> own_roles = {});

}  // namespace troupe
