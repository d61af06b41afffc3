#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/schedule/cursor.hpp>
#include <troupe/engine/schedule/versions.hpp>
#include <troupe/engine/sources/prompts.hpp>

namespace troupe {

/// Where a run that stands at `start` ends, if dynamic sampling drops nothing.
Position end_of_run(const RunConfig& config, std::int64_t dataset_size, const Position& start);

/// The state of every prompt between admission and the end of its step. It holds the staleness bound: step n is
/// admitted once version n - 1 - max_staleness is published, and each task names that version as its oldest.
class Ledger {
 public:
  struct Assignment {
    std::size_t worker;
    Task task;
  };

  /// A task whose worker has to drop it, and its replacement.
  struct Reissue {
    std::size_t old_worker;
    std::int64_t old_id;
    Assignment replacement;
  };

  /// `config`, which is completed, must outlive it. With trainer.epochs, all of `data` is counted. It has no workers
  /// yet.
  Ledger(const RunConfig& config, const Dataset& data, const Position& start,
         std::vector<std::int64_t> older_versions = {}, OwnParts own = {});

  const Position& position() const { return position_; }
  /// Known once all groups of that step are scored.
  bool is_last(std::int64_t step) const { return step == last_step_ || (step == admitted_ && cursor_.empty()); }
  bool finished() const { return is_last(position_.step); }
  std::int64_t published() const { return published_; }
  const Versions& versions() const { return versions_; }
  /// The prompts between admission and the end of their step or pass.
  std::size_t size() const { return entries_.size(); }

  /// Admits the training prompts that the bound now allows, and replacements for filtered groups. Gives each prompt
  /// that has no worker to the one with the least to do, if there is any. Throws InputError for a row that cannot be
  /// tokenized.
  std::vector<Assignment> admit(double now);
  /// Held-out prompts, for a version that is on offer.
  void admit_held_out(const Dataset& held_out, std::int64_t version);
  /// Records a scored group. The answer to a task that was issued again is ignored.
  void scored(Group group);

  /// It gets its part of the prompts from now on.
  void add_worker(std::size_t worker) { load_.try_emplace(worker); }
  /// What it still owes is for admit() to give out again, and its answers count no more.
  void remove_worker(std::size_t worker);

  /// The current step's groups that are scored and not yet with the trainer, with their advantages. With
  /// cluster.colocate, none while any sampler has work; with run.deterministic, or if the algorithm needs it, all at
  /// once.
  std::optional<Batch> next_batch();
  /// Those that the current step has dropped, in data order.
  std::vector<Filtered> filtered() const;
  /// Ends the current step and returns its groups in data order.
  std::vector<Group> finish_step(bool published, double now);
  /// The held-out groups of the oldest version whose groups are all scored.
  std::optional<std::vector<Group>> finish_held_out();
  bool awaits_held_out() const;
  /// Those of the passes that are not finished.
  std::vector<std::int64_t> held_out_versions() const;

  /// Issues again each group that the current step has waited for past its deadline. Throws after three tries.
  std::vector<Reissue> reissue_overdue(double now);
  /// Issues again all groups that the current step or a pass waits for. Issues none if one has had three tries.
  std::vector<Reissue> reissue_awaited(double now);
  /// For a process that was suspended, which is no group's fault.
  void restart_deadlines(double now) { step_started_ = now; }
  /// Throws if the current step has to drop more groups than it may.
  void check_filtered() const;
  /// In words, for a message about a stall.
  std::string waiting_for() const;

 private:
  enum class State : std::uint8_t { unassigned, sampling, scored, training };

  struct Entry {
    Group group;
    State state = State::unassigned;
    std::size_t worker = 0;
    double issued = 0;
    int misses = 0;
  };

  /// A step, or a pass over the held-out prompts.
  struct Tally {
    std::int64_t unscored = 0;
    /// Places that have not been handed on, those that have, and those that wait for a replacement.
    std::vector<std::int64_t> scored, training, to_replace;
    std::map<std::int64_t, Filtered> filtered;

    bool is_complete() const { return unscored == 0 && to_replace.empty(); }
  };

  /// The tasks that a worker owes.
  struct Load {
    std::int64_t all = 0, held_out = 0;
  };

  void add(std::int64_t place, Task task);
  void add_next_prompt(std::int64_t step);
  void admit_steps();
  void replace_filtered();
  /// Takes the entry from its worker.
  void recall(const Entry& entry);
  /// The least busy that suits the task, other than `avoid` if there is another.
  std::size_t choose_worker(const Task& task, std::optional<std::size_t> avoid) const;
  /// Gives the entry a new id and a worker.
  Assignment issue(std::int64_t place, double now, std::optional<std::size_t> avoid = {});
  Reissue reissue(std::int64_t place, double now);
  /// Whether the current step cannot end without it.
  bool is_awaited(const Task& task) const;

  const RunConfig& config_;
  PromptOrder order_;
  Algorithm algorithm_;
  Versions versions_;
  Position position_;
  Cursor cursor_;
  std::int64_t last_step_, admitted_, published_, next_id_ = 0, next_held_out_ = -1;
  double step_started_ = 0;
  /// By place in the data order. Held-out prompts count down from -1.
  std::map<std::int64_t, Entry> entries_;
  std::set<std::int64_t> unassigned_;
  std::map<std::int64_t, std::int64_t> place_of_id_;
  /// By step, and by version.
  std::map<std::int64_t, Tally> steps_, passes_;
  std::map<std::size_t, Load> load_;
};

}  // namespace troupe
