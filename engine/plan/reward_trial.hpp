#pragma once

#include <string>

#include <troupe/engine/plan/plan.hpp>

namespace troupe {

/// Scores two made-up completions of a few training rows, and says in a few lines what came of it. Throws InputError if
/// the reward fails or gives no answer in time.
std::string try_reward(const Plan& plan);

/// Returns the first prompt of the run as the model sees it, on one line, and under `sft` its trained tokens on
/// another. A long one loses its middle.
std::string show_prompt(const Plan& plan);

}  // namespace troupe
