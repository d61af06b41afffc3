#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <vector>

#include <troupe/engine/trajectory/group.hpp>
#include <troupe/engine/trajectory/source.hpp>

namespace troupe {

/// How far a run has come.
struct Position {
  /// The prompts are those that are done with: trained, or dropped.
  std::int64_t step = 0, prompts = 0;
  /// The prompts that are done with are the first in the data order, apart from these places, which a replacement has
  /// overtaken. The list is in ascending order.
  std::vector<std::int64_t> owed;
  /// It counts those of the prompts that were dropped.
  std::int64_t filtered = 0;

  TROUPE_WIRE(step, prompts, owed, filtered)
};

/// What stays of a group that was dropped.
struct Filtered {
  std::int64_t epoch = 0, row = 0, index = 0;
  std::vector<double> rewards;
  std::string reason;

  /// Returns the mean of the rewards that are numbers, or NaN.
  double reward() const {
    double mean = NAN, count = 0;
    for (const double one : rewards) {
      if (!std::isnan(one)) mean = ++count == 1 ? one : mean + (one - mean) / count;
    }
    return mean;
  }

  TROUPE_WIRE(epoch, row, index, rewards, reason)
};

/// Dynamic sampling gives this reason when it drops a group.
inline constexpr std::string_view equal_rewards_reason = "equal_rewards";

/// Where a program's own source stands. From this a new one goes on as the old one would have.
struct SourceState {
  struct OpenPick {
    std::int64_t index = 0;
    Pick pick;

    TROUPE_WIRE(index, pick)
  };
  /// The source is to observe it before it makes the pick of this index.
  struct DueResult {
    std::int64_t before = 0;
    TaskResult result;

    TROUPE_WIRE(before, result)
  };

  /// Whether the source has answered at all, and what it saved then.
  bool has_saved = false;
  std::string saved;
  /// This is the index of its next pick.
  std::int64_t next = 0;
  /// These are its picks whose steps have not ended, and the results that it has not had. Both are in order.
  std::vector<OpenPick> open;
  std::vector<DueResult> due;

  TROUPE_WIRE(has_saved, saved, next, open, due)
};

/// All that a resume needs beside tensors.
struct CheckpointState {
  Position position;
  std::int64_t updates = 0;
  double elapsed_seconds = 0;
  /// This is the checksum of the rows that `position` counts through.
  std::uint64_t data_checksum = 0;
  /// A deterministic run lists the versions before this one that are yet to sample a step. The checkpoint has them too.
  std::vector<std::int64_t> older_versions;
  /// These are the versions before this one whose pass over the held-out prompts is not finished. The checkpoint has
  /// them too.
  std::vector<std::int64_t> unscored_versions;
  std::int64_t critic_updates = 0;
  SourceState source;

  /// Returns `older_versions` and `unscored_versions` as one list, in ascending order.
  std::vector<std::int64_t> stored_versions() const {
    std::vector<std::int64_t> all;
    std::ranges::set_union(older_versions, unscored_versions, std::back_inserter(all));
    return all;
  }

  TROUPE_WIRE(position, updates, elapsed_seconds, data_checksum, older_versions, unscored_versions, critic_updates,
              source)
};

/// Some groups of a step. The ledger makes these for all trainers, and the balancer from that one for each.
struct Batch {
  std::int64_t step = 0;
  std::vector<Group> groups;
  /// With these the step is complete.
  bool last = false;
  /// The balancer gives the step's counts so far, on all ranks and in groups that need no work.
  std::int64_t trainable_tokens = 0, trainable_samples = 0;
  /// Ranks in lockstep need the most micro-batches that any replica has from this batch.
  std::int64_t passes = 0;
  /// They also need the most of these micro-batches that are pieces of a tree, on any replica.
  std::int64_t pieces = 0;
  /// The coordinator sets this in the last batch if the samplers are to get the version that the step makes.
  bool publish = false;
  /// The groups are held-out rows, whose loss the trainers only measure. `step` is then the one that comes next.
  bool held_out = false;

  TROUPE_WIRE(step, groups, last, trainable_tokens, trainable_samples, passes, pieces, publish, held_out)
};

}  // namespace troupe
