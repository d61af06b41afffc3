#pragma once

#include <map>
#include <optional>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/sources/picks.hpp>
#include <troupe/engine/sources/source_calls.hpp>

namespace troupe {

/// Gives each admitted task its prompt: from the data set at once, or from a program's own source when that answers.
///
/// Such a source gets one call at a time, and saves its state with each answer. The feed keeps that, the picks whose
/// steps have not ended, and the results that the source has yet to observe. So a checkpoint never waits for the
/// source, and neither a new worker nor a resume repeats or skips a pick or a result.
class TaskFeed {
 public:
  /// Without `reader`, the source is `data`.
  TaskFeed(const RunConfig& config, const Dataset& data, std::optional<PickReader> reader,
           const CheckpointState& start);

  /// `task` has its index.
  void ask(Task task) { asked_.push_back(std::move(task)); }
  /// Returns the tasks that have their prompts now. A pick that is too long gives a group that is dropped. Throws
  /// InputError for a row that cannot be tokenized.
  std::vector<Group> take();
  bool is_waiting() const { return !asked_.empty(); }

  /// Returns the call for the picks before `end`, unless there is one under way or none is missing.
  std::optional<PickCall> next_call(std::int64_t end);
  /// Throws InputError for a pick that is not valid, and then keeps nothing of the answer.
  void receive(Picks answer);
  /// Notes that the call that is under way will not be answered.
  void recall() { call_.reset(); }
  /// Notes that a step has ended with these results, when the picks before `end` had been admitted.
  void finish(std::vector<TaskResult> results, std::int64_t end);

  SourceState state() const;

 private:
  std::optional<PromptOrder> order_;
  std::optional<PickReader> reader_;
  std::vector<Task> asked_;

  /// Its open picks are in `open_`.
  SourceState state_;
  std::map<std::int64_t, Pick> open_;
  std::int64_t next_id_ = 0;
  /// It holds the number of picks and of results in the call that is under way.
  std::optional<std::pair<std::size_t, std::int64_t>> call_;
};

}  // namespace troupe
