#pragma once

#include <optional>

#include <troupe/engine/schedule/failure.hpp>

namespace troupe {

/// Counts the restarts of one worker, or of the trainers together, against cluster.max_restarts.
struct Restarts {
  /// Counts one more. If they were used up, it returns the failure that ends the job, which names the first cause.
  std::optional<Failed> add(const Failed& cause, std::int64_t most);

  std::int64_t count = 0;
  std::optional<Failed> first_cause;
};

}  // namespace troupe
