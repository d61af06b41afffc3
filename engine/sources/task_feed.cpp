#include <algorithm>

#include <troupe/engine/sources/task_feed.hpp>

namespace troupe {

TaskFeed::TaskFeed(const RunConfig& config, const Dataset& data, std::optional<PickReader> reader,
                   const CheckpointState& start)
    : reader_(std::move(reader)), state_(start.source) {
  if (!reader_) order_.emplace(data, config.data.shuffle, config.run.seed);
  for (auto& [index, pick] : std::exchange(state_.open, {})) open_.emplace(index, std::move(pick));
  // The run may have had another source before.
  if (!state_.has_saved)
    state_.next = start.position.owed.empty() ? start.position.prompts : start.position.owed.front();
}

std::vector<Group> TaskFeed::take() {
  std::vector<Group> groups;
  for (Task& task : std::exchange(asked_, {})) {
    if (order_) {
      auto [epoch, prompt] = order_->at(task.index);
      task.epoch = epoch;
      groups.push_back(group_of(std::move(task), std::move(prompt)));
    } else if (const auto pick = open_.find(task.index); reader_ && pick != open_.end()) {
      // A group is known by its epoch and row, which seed its samples too, and a source may pick a row again.
      task.epoch = task.index;
      groups.push_back(group_of(std::move(task), reader_->read(pick->second, pick->first)));
    } else {
      asked_.push_back(std::move(task));
    }
  }
  return groups;
}

std::optional<PickCall> TaskFeed::next_call(std::int64_t end) {
  if (!reader_ || call_ || end <= state_.next) return std::nullopt;
  PickCall call{next_id_, state_.has_saved, state_.saved, state_.next, end};
  std::ranges::copy_if(state_.due, std::back_inserter(call.due), [&](const auto& due) { return due.before < end; });
  call_.emplace(end - state_.next, std::ssize(call.due));
  return call;
}

void TaskFeed::receive(Picks answer) {
  // A worker that was replaced may still answer, and its call may have asked for fewer.
  if (!reader_ || !call_ || answer.id != next_id_ || answer.picks.size() != call_->first) return;
  for (std::int64_t i = 0; i < std::ssize(answer.picks); ++i) reader_->read(answer.picks[i], state_.next + i);
  for (Pick& pick : answer.picks) open_[state_.next++] = std::move(pick);
  state_.due.erase(state_.due.begin(), state_.due.begin() + call_->second);
  state_.has_saved = true;
  state_.saved = std::move(answer.saved);
  ++next_id_;
  call_.reset();
}

void TaskFeed::finish(std::vector<TaskResult> results, std::int64_t end) {
  if (!reader_) return;
  // After a resume, fewer picks may be admitted than were when the last results came. They have to stay in order.
  const std::int64_t before = std::max({end, state_.next, state_.due.empty() ? 0 : state_.due.back().before});
  for (TaskResult& result : results) {
    result.row = open_.extract(result.index).mapped().row;
    state_.due.push_back({before, std::move(result)});
  }
}

SourceState TaskFeed::state() const {
  if (!reader_) return {};
  SourceState state = state_;
  for (const auto& [index, pick] : open_) state.open.push_back({index, pick});
  return state;
}

}  // namespace troupe
