#include <troupe/engine/sources/source_calls.hpp>

namespace troupe {

Picks SourceRunner::answer(const PickCall& call) {
  if (std::exchange(next_id_, call.id + 1) != call.id || call.saved != saved_) {
    source_.reset();
    source_ = make_();
    if (!source_) throw Error("its factory has returned no source");
    if (call.has_saved) source_->restore(call.saved);
  }
  Picks answer{call.id};
  auto due = call.due.begin();
  for (std::int64_t index = call.first; index < call.end; ++index) {
    for (; due != call.due.end() && due->before <= index; ++due) source_->observe(due->result);
    answer.picks.push_back(source_->next(index));
  }
  answer.saved = saved_ = source_->save();
  return answer;
}

}  // namespace troupe
