#include <troupe/engine/rollout/recorder.hpp>

namespace troupe {

std::int32_t& Recorder::last_node(const PagedBatch& batch, PageRun run) {
  const std::int64_t page = batch.page_table[run.first + (run.length - 1) / page_tokens];
  by_slot_.resize(std::max(std::ssize(by_slot_), (page + 1) * page_tokens), Recording::unknown);
  return by_slot_[page * page_tokens + (run.length - 1) % page_tokens];
}

void Recorder::record(const Scheduler::Step& step, std::int64_t version, const std::function<void(LinearHook)>& run) {
  // What attends to keys of other weights is not what the trainer would compute.
  if (std::exchange(version_, version) != version) by_slot_.clear();
  const std::shared_ptr<Recording> recording = recordings_.to_record(version, spec_, size_);
  if (!recording) return run({});
  std::vector<std::int32_t> nodes;
  for (std::size_t row = 0; row < step.tokens.size(); ++row) {
    const auto& [prefix, own] = step.batch.rows[row];
    const PageRun before = own.length > 1 ? PageRun{own.first, own.length - 1} : prefix;
    const std::int32_t parent = before.length > 0 ? last_node(step.batch, before) : Recording::root;
    nodes.push_back(step.is_held_out[row] ? Recording::unknown : recording->node_after(parent, step.tokens[row]));
    last_node(step.batch, own) = nodes.back();
  }
  const Recording::Places places = recording->reserve(nodes, step.outputs);
  run(recording->recorder(places));
  recording->commit(nodes, step.outputs, places);
}

}  // namespace troupe
