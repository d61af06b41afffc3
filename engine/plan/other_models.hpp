#pragma once

#include <troupe/engine/plan/plan.hpp>

/// This file declares a run's models beside the policy: a critic, teachers, reward models, and those of a program's
/// stages.
namespace troupe {

/// Opens the model of each stage that has one, and downloads it if need be. Throws InputError.
std::map<std::string, Model> open_stage_models(const RunConfig& config);

/// Returns what a resume compares of the roles: the names of a program's own, and a checksum of each model. That is of
/// the start of each tensor, which shows another model without reading all of it.
Checksums checksums_of_roles(const RunConfig& config, const std::map<std::string, Model>& models);

/// Throws InputError unless the critic and the stages' models can read what the plan's policy samples. It may add a
/// warning.
void check_other_models(Plan& plan);

}  // namespace troupe
