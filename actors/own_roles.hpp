#pragma once

#include <troupe/actors/role.hpp>
#include <troupe/engine/config/role_table.hpp>

namespace troupe {

/// Returns the role's row of the table. `is_known_to_workers` says whether the job's Processes has it. Throws
/// InputError.
RoleSpec spec_of(const Role& role, bool is_known_to_workers);

/// Returns the code of a role that is no trainer, sampler or reward: one of `own`, or a teacher or a reward model.
/// Throws Error if this program has none of that name and kind.
Role code_of(const RoleSpec& spec, std::vector<Role> own);

}  // namespace troupe
