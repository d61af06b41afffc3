#pragma once

#include <troupe/engine/config/run_config.hpp>
#include <troupe/models/spec.hpp>

/// These functions check that a model can be divided as the run asks. Both throw InputError.
namespace troupe {

/// Checks any model that the trainers train. The message starts with `source`.
void check_trainer_layout(const RunConfig::Trainer& trainer, const ModelSpec& spec, const std::string& source);

/// Checks the policy, which the samplers have too. It also refuses the keys for experts in a model without any.
void check_layout(const RunConfig& config, const ModelSpec& spec);

}  // namespace troupe
