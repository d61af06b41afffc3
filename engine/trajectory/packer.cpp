#include <algorithm>
#include <cmath>
#include <map>

#include <troupe/engine/trajectory/packer.hpp>

namespace troupe {
namespace {

/// The rows that a completion needs: its tokens before the last trained one, each of which predicts the next.
std::int64_t rows_of(const Trajectory& sample) {
  const auto last = std::ranges::find(sample.loss_mask.rbegin(), sample.loss_mask.rend(), 1);
  return std::max<std::int64_t>(0, sample.loss_mask.rend() - last - 1);
}

/// Adds the rows of a sample below the segment of its prompt, with a segment for each stretch that nothing forks from.
void add_rows(Forest& forest, int prompt, const Trajectory& sample) {
  const std::int64_t rows = rows_of(sample);
  // These map a segment's first token to the one that it follows, and its last token to the segment.
  std::map<std::int64_t, std::int64_t> parents{{0, -1}};
  std::map<std::int64_t, int> segments{{-1, prompt}};
  for (const auto [first, parent] : sample.branches) {
    parents[first] = parent;
    parents.try_emplace(parent + 1, parent);
  }
  for (auto run = parents.begin(); run != parents.end() && run->first < rows;) {
    const auto [first, parent] = *run++;
    const std::int64_t end = run == parents.end() ? rows : std::min(rows, run->first);
    segments[end - 1] = forest.add(segments.at(parent), std::span(sample.tokens).subspan(first, end - first));
  }
}

void add_target(MicroBatch& batch, const Trajectory& sample, std::size_t token, std::int64_t row) {
  const auto add_at = [place = batch.advantages.size()](std::vector<float>& column, float absent, float value) {
    column.resize(place, absent);
    column.push_back(value);
  };
  batch.targets.rows.push_back(row);
  batch.targets.tokens.push_back(sample.tokens[token]);
  batch.sampled_logprobs.push_back(sample.logprobs[token]);
  batch.advantages.push_back(static_cast<float>(sample.advantage));
  batch.oldest_versions.push_back(sample.versions.front());
  if (!sample.token_advantages.empty()) add_at(batch.token_advantages, 0, sample.token_advantages[token]);
  if (sample.teacher_logprobs.empty()) return;
  add_at(batch.teacher_logprobs, NAN, sample.teacher_logprobs[token]);
  add_at(batch.teacher_weights, 0, sample.teacher_weight);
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
    add_rows(forest, prompt, sample);
    auto branch = sample.branches.begin();
    for (std::int64_t i = 0; i < std::ssize(sample.tokens); ++i) {
      const std::int64_t parent = branch != sample.branches.end() && branch->first == i ? branch++->parent : i - 1;
      if (sample.loss_mask[i] != 0) add_target(batch, sample, i, parent < 0 ? prompt_end : first_row + parent);
    }
  }
}

}  // namespace

MicroBatch take_micro_batch(std::deque<Group>& groups, std::int64_t max_tokens) {
  MicroBatch batch;
  while (!groups.empty()) {
    auto& [task, samples, dropped] = groups.front();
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
