#pragma once

#include <map>
#include <optional>
#include <vector>

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/schedule/cursor.hpp>
#include <troupe/engine/schedule/versions.hpp>

namespace troupe {

/// Returns where a run that stands at `start` ends, if no group is dropped.
Position end_of_run(const RunConfig& config, std::int64_t dataset_size, const Position& start);

/// Sees to it that each task of the source is trained once or dropped, within the staleness bound. Step n is admitted
/// once version n - 1 - max_staleness is published, and each of its tasks names that version as its oldest.
class Ledger {
 public:
  struct Step {
    /// Both lists are in the source's order.
    std::vector<Group> trained;
    std::vector<Filtered> dropped;
  };

  /// `config`, which is completed, must outlive it. An epoch has `dataset_size` tasks.
  Ledger(const RunConfig& config, std::int64_t dataset_size, const Position& start,
         std::vector<std::int64_t> older_versions = {}, OwnParts own = {});

  const Position& position() const { return position_; }
  /// Whether this is the run's last step, which is known once all of its groups are scored.
  bool is_last(std::int64_t step) const { return step == last_step_ || (step == admitted_ && cursor_.empty()); }
  bool finished() const { return is_last(position_.step); }
  std::int64_t published() const { return published_; }
  const Versions& versions() const { return versions_; }
  /// No task from this index on has been admitted.
  std::int64_t next_index() const { return cursor_.next(); }
  /// Counts the tasks between admission and the end of their step, without those that were dropped.
  std::size_t size() const;

  /// Returns the tasks that the bound now allows, and replacements for dropped groups. They have no prompts yet.
  std::vector<Task> admit();
  /// Takes the group of an admitted task, which must come only once.
  void scored(Group group);

  /// Returns the current step's groups that are scored and not yet with the trainers, with their advantages. With
  /// run.deterministic, or if the algorithm needs it, they come all at once.
  std::optional<Batch> next_batch();
  Step finish_step(bool published);

  /// Throws if the current step has to drop more groups than it may.
  void check_dropped() const;

 private:
  /// The tasks of one step. Its maps go by their index.
  struct Tally {
    std::int64_t unscored = 0;
    std::map<std::int64_t, Group> scored, training, to_replace;
    std::map<std::int64_t, Filtered> dropped;
    /// The trainers have its last batch.
    bool is_closed = false;

    bool is_complete() const { return unscored == 0 && to_replace.empty(); }
  };

  void admit_next(std::int64_t step, std::vector<Task>& tasks);
  void replace_dropped(std::vector<Task>& tasks);

  const RunConfig& config_;
  Algorithm algorithm_;
  Versions versions_;
  Position position_;
  Cursor cursor_;
  /// A longer run would admit steps after the last. Where that decides which tasks a step gets, this one takes their
  /// places too, so that it can be extended with the same result.
  bool looks_past_end_;
  std::int64_t last_step_, admitted_, published_;
  std::map<std::int64_t, Tally> steps_;
};

}  // namespace troupe
