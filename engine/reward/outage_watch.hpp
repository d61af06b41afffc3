#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/reward/streak.hpp>
#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// Keeps a reward's outage from using prompts up untrained. It stands between the Scorer and the coordinator. Each data
/// source needs its own, since it may have its own judge.
///
/// A group in which no sample gets a score may have a row that the reward declines, or may have met a judge
/// that is down. To tell which, it holds the group back and probes the reward with the last group that did get a score.
/// Once a probe passes, the group is scored again. Only if that fails too, and the next probe passes, is the row at
/// fault, and the group goes on without scores. While probes fail it waits, and in the end it fails the run.
/// Until a source has had its first score, the reward may be declining all those rows. Its groups then go on without
/// scores after the last probe, and only FailureStreak's limit fails the run.
class OutageWatch {
 public:
  struct Options {
    /// The failure calls the reward by this name.
    std::string name;
    /// The run fails once so many further probes have failed, or at the first to fail after this long.
    std::int64_t retries = 0;
    double max_seconds = 0;
  };

  struct Orders {
    std::vector<Group> to_score, to_pass_on;
    /// If it is set, call probe() after this many seconds.
    std::optional<double> pause_seconds;
    /// This says why the run cannot go on, and is empty if it can.
    std::string failure;
  };

  explicit OutageWatch(Options options) : options_(std::move(options)) {}

  /// Call it with each group from a sampler, before that is scored.
  void remember(const Group& group);
  /// Takes whatever the Scorer has finished.
  Orders scored(Group group, double now);
  Orders probe();

 private:
  struct Entry {
    /// It is the group as it was before it was scored.
    Group group;
    std::int64_t number = 0;
    /// While the group is held back, this is what the Scorer made of it.
    std::optional<Group> result;
    bool is_second_try = false, precedes_probe = false;
  };

  Orders probe_passed();
  Orders probe_failed(const Group& probe, double now);
  void pass_on(Group group, Orders& orders);
  bool holds_any() const;

  Options options_;
  /// The key is the task's id.
  std::map<std::int64_t, Entry> entries_;
  std::optional<Group> last_scored_;
  FailureStreak streak_;
  std::int64_t next_number_ = 0, probes_ = 0, failed_probes_ = 0;
  double failing_since_ = 0;
  bool is_probing_ = false;
  /// Whether the last probe was a group that has had a score. Until there is one, it is a group that is held back.
  bool probe_has_scored_ = false;
};

}  // namespace troupe
