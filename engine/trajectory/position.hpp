#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// How far a run has come.
struct Position {
  /// The prompts are those that are done with: trained, or dropped by dynamic sampling.
  std::int64_t step = 0, prompts = 0;
  /// They are the first in the data order, apart from these places, which a replacement has overtaken. Ascending.
  std::vector<std::int64_t> owed;
  /// Those of them that were dropped.
  std::int64_t filtered = 0;

  TROUPE_WIRE(step, prompts, owed, filtered)
};

/// What stays of a group that dynamic sampling has dropped.
struct Filtered {
  std::int64_t epoch = 0, row = 0;
  /// Those that have a reward, which is the same for all.
  std::int64_t samples = 0;
  double reward = 0;

  TROUPE_WIRE(epoch, row, samples, reward)
};

/// All that a resume needs beside tensors.
struct CheckpointState {
  Position position;
  std::int64_t updates = 0;
  double elapsed_seconds = 0;
  /// Of the rows that `position` counts through.
  std::uint64_t data_checksum = 0;
  /// With run.deterministic: the versions before this one that are yet to sample a step. The checkpoint has them too.
  std::vector<std::int64_t> older_versions;
  /// The versions before this one whose pass over the held-out prompts is not finished. The checkpoint has them too.
  std::vector<std::int64_t> unscored_versions;

  /// Both lists as one, ascending.
  std::vector<std::int64_t> stored_versions() const {
    std::vector<std::int64_t> all;
    std::ranges::set_union(older_versions, unscored_versions, std::back_inserter(all));
    return all;
  }

  TROUPE_WIRE(position, updates, elapsed_seconds, data_checksum, older_versions, unscored_versions)
};

/// Some groups of a step. The ledger makes these for all trainers, and the balancer from that one for each.
struct Batch {
  std::int64_t step = 0;
  std::vector<Group> groups;
  /// With these the step is complete.
  bool last = false;
  /// From the balancer: the step's so far, on all ranks and in groups that need no work.
  std::int64_t trainable_tokens = 0, trainable_samples = 0;
  /// For ranks in lockstep: the micro-batches of the replica that has the most from this deal.
  std::int64_t passes = 0;
  /// From the coordinator, with the last: the samplers are to get the version that the step makes.
  bool publish = false;

  TROUPE_WIRE(step, groups, last, trainable_tokens, trainable_samples, passes, publish)
};

}  // namespace troupe
