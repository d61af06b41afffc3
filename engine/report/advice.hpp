#pragma once

#include <string>

#include <troupe/engine/report/history.hpp>

namespace troupe {

/// Returns what limits the run's speed, and which setting to change.
std::string advice_for(const History& run);

}  // namespace troupe
