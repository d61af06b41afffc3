#include <algorithm>

#include <troupe/engine/trajectory/packer.hpp>

namespace troupe {
namespace {

/// The rows that a completion needs: its tokens before the last trained one, each of which predicts the next.
std::int64_t rows_of(const Trajectory& sample) {
  const auto last = std::ranges::find(sample.loss_mask.rbegin(), sample.loss_mask.rend(), 1);
  return std::max<std::int64_t>(0, sample.loss_mask.rend() - last - 1);
}

void add_group(MicroBatch& batch, const Task& task, std::span<const Trajectory> samples) {
  Forest& forest = batch.forest;
  const std::int64_t rows_before = forest.rows();
  const int prompt = forest.add_sequence(task.prompt);
  batch.prompt_tokens += std::ssize(task.prompt);
  batch.reused_tokens += std::ssize(task.prompt) - (forest.rows() - rows_before);
  const std::int64_t prompt_end = forest.segments()[prompt].end_row() - 1;
  for (const Trajectory& sample : samples) {
    if (const Return own = return_of(task, sample); own.tokens > 0) batch.samples.push_back(own);
    const std::int64_t first_row = forest.rows();
    forest.add(prompt, std::span(sample.tokens).first(rows_of(sample)));
    for (std::int64_t i = 0; i < std::ssize(sample.tokens); ++i) {
      if (sample.loss_mask[i] == 0) continue;
      batch.targets.rows.push_back(i == 0 ? prompt_end : first_row + i - 1);
      batch.targets.tokens.push_back(sample.tokens[i]);
      batch.sampled_logprobs.push_back(sample.logprobs[i]);
      batch.advantages.push_back(static_cast<float>(sample.advantage));
      batch.oldest_versions.push_back(sample.versions.front());
    }
  }
}

}  // namespace

MicroBatch take_micro_batch(std::deque<Group>& groups, std::int64_t max_tokens) {
  MicroBatch batch;
  while (!groups.empty()) {
    auto& [task, samples] = groups.front();
    std::int64_t room =
        max_tokens - batch.forest.rows() - std::ssize(task.prompt) + batch.forest.shared_tokens(task.prompt);
    auto end = samples.begin();
    for (; end != samples.end() && rows_of(*end) <= room; ++end) room -= rows_of(*end);
    if (end != samples.end() && batch.forest.rows() > 0) break;
    if (end == samples.begin() && !samples.empty()) ++end;
    add_group(batch, task, {samples.begin(), end});
    samples.erase(samples.begin(), end);
    if (!samples.empty()) break;
    groups.pop_front();
  }
  return batch;
}

std::deque<MicroBatch> pack(std::vector<Group> groups, std::int64_t max_tokens) {
  std::deque<Group> pending(std::make_move_iterator(groups.begin()), std::make_move_iterator(groups.end()));
  std::deque<MicroBatch> batches;
  while (!pending.empty()) {
    if (MicroBatch batch = take_micro_batch(pending, max_tokens); batch.trained_tokens() > 0)
      batches.push_back(std::move(batch));
  }
  return batches;
}

MicroBatch idle_micro_batch() {
  MicroBatch batch{.idle = true};
  add_group(batch, {.prompt = {0}}, std::vector{Trajectory{{0}, {0}, {0}, {1}}});
  return batch;
}

}  // namespace troupe
