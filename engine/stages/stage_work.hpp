#pragma once

#include <functional>

#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/stages/stage_model.hpp>
#include <troupe/engine/weights/manifest.hpp>

namespace troupe {

/// Returns the channel on which the loader offers the model of this stage.
Channel channel_of(const RoleTable& roles, const std::string& stage);

/// Runs a teacher or a reward model of the run file on a group. A teacher adds its log-probs. A reward model leaves its
/// score among each sample's details, under its role's name, for the reward to add up.
void run_built_in_stage(const RoleSpec& role, StageModel& model, Group& group);

/// Returns the group as `stage` has left it, with the task that it came with. Throws Error if the stage has changed
/// what was sampled, or has added a column that does not fit.
Group run_stage(const std::function<void(Group&)>& stage, const Group& given);

}  // namespace troupe
