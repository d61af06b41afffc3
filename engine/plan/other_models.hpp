#pragma once

#include <troupe/engine/plan/plan.hpp>

/// A run's models beside the policy: a critic, teachers, reward models, and those of a program's stages.
namespace troupe {

/// Opens the model of each stage that has one, and downloads it if need be. Throws InputError.
std::map<std::string, Model> open_stage_models(const RunConfig& config);

/// Returns a checksum for each, from the start of each tensor. That shows another model without reading all of it.
Checksums checksums_of(const std::map<std::string, Model>& models);

/// Throws InputError unless the critic and the stages' models can read what the plan's policy samples.
void check_other_models(const Plan& plan);

}  // namespace troupe
