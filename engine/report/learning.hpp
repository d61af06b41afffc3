#pragma once

#include <string>

#include <troupe/engine/report/history.hpp>

namespace troupe {

/// Says whether the run learns, and what stands in the way. It is empty for a run that is too short to judge.
std::string learning_advice_for(const History& run);

}  // namespace troupe
