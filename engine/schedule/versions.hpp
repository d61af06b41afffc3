#pragma once

#include <cstdint>
#include <vector>

namespace troupe {

struct RunConfig;

/// Decides which version samples which step.
///
/// In a deterministic run, a sampler holds one version until its longest sample ends, so steps that overlap go to
/// different samplers. The trainers and the checkpoints also keep each version until its steps are done.
class Versions {
 public:
  /// Follows a run that starts at the version `start`, with the `older` ones of its checkpoint. `config` is completed.
  Versions(const RunConfig& config, std::int64_t start, std::vector<std::int64_t> older);

  /// Returns the oldest version that the staleness bound allows for the step. With run.deterministic it is a published
  /// one, and the only one allowed.
  std::int64_t for_step(std::int64_t step) const;
  /// Returns the versions before `version` that a run which goes on from there needs.
  std::vector<std::int64_t> older_than(std::int64_t version) const;

 private:
  bool exact_;
  std::int64_t staleness_, every_;
  /// These versions are in ascending order.
  std::vector<std::int64_t> at_start_;
};

}  // namespace troupe
