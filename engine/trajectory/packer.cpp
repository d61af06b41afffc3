#include <algorithm>
#include <cmath>

#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/engine/trajectory/tree.hpp>

namespace troupe {
namespace {

/// Returns the runs that have a trained token, each up to the last of those.
std::vector<TokenRun> trained_runs(const Trajectory& sample) {
  std::vector<TokenRun> runs = runs_of(sample);
  for (TokenRun& run : runs) {
    while (run.end > run.first && sample.loss_mask[run.end - 1] == 0) --run.end;
  }
  std::erase_if(runs, [](const TokenRun& run) { return run.end == run.first; });
  return runs;
}

/// Returns all tokens that the last one of the run follows. Each has a row, which predicts the next.
std::vector<std::int32_t> context_of(const Task& task, const Trajectory& sample, const TokenRun& run) {
  std::vector<std::int32_t> path = path_to(sample, run.end - 1, task.prompt);
  path.pop_back();
  return path;
}

/// Adds the prompt as the first of these samples has it.
int add_prompt(Forest& forest, const Task& task, std::span<const Trajectory> samples) {
  return forest.add_sequence(task.prompt, samples.empty() ? task.routes : prompt_routes_of(task, samples.front()));
}

/// Adds the rows that a run needs, and returns the segment that they end with. A plain completion shares no more than
/// its prompt, since siblings cost the kernels less than further forks do.
int add_rows(Forest& forest, const Task& task, const Trajectory& sample, const TokenRun& run) {
  const std::size_t width = sample.route_width();
  if (!sample.branches.empty() || sample.loss_mask.front() == 0) {
    const std::vector<std::uint16_t> routes = routes_to(sample, run.end - 1, prompt_routes_of(task, sample));
    return forest.add_sequence(context_of(task, sample, run), std::span(routes).first(routes.size() - width));
  }
  return forest.add(add_prompt(forest, task, {&sample, 1}), std::span(sample.tokens).first(run.end - 1),
                    std::span(sample.routes).first((run.end - 1) * width));
}

/// Returns the last `count` rows of the path that ends with this segment.
std::vector<std::int64_t> last_rows(const Forest& forest, int segment, std::int64_t count) {
  std::vector<std::int64_t> rows(count);
  for (; count > 0 && segment != no_parent; segment = forest.segments()[segment].parent) {
    const Segment& own = forest.segments()[segment];
    for (std::int64_t row = own.end_row(); row > own.first_row && count > 0;) rows[--count] = --row;
  }
  return rows;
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
  if (!sample.token_advantages.empty()) add_at(batch.token_advantages, 0, sample.token_advantages[token]);
  if (sample.teacher_logprobs.empty()) return;
  add_at(batch.teacher_logprobs, NAN, sample.teacher_logprobs[token]);
  add_at(batch.teacher_weights, 0, sample.teacher_weight);
}

/// Adds the trained tokens of these runs as one sample.
void add_runs(MicroBatch& batch, const Task& task, const Trajectory& sample, std::span<const TokenRun> runs) {
  if (runs.empty()) return;
  const std::int64_t before = batch.trained_tokens();
  for (const TokenRun& run : runs) {
    const auto rows = last_rows(batch.forest, add_rows(batch.forest, task, sample, run), run.end - run.first);
    for (std::int64_t i = run.first; i < run.end; ++i) {
      if (sample.loss_mask[i] != 0) add_target(batch, sample, i, rows[i - run.first]);
    }
  }
  batch.oldest_versions.resize(batch.trained_tokens(), versions_of(task, sample).min);
  batch.samples.emplace_back(return_of(task, sample)).tokens = batch.trained_tokens() - before;
}

void add_group(MicroBatch& batch, const Task& task, std::span<const Trajectory> samples) {
  const std::int64_t rows_before = batch.forest.rows();
  add_prompt(batch.forest, task, samples);
  batch.prompt_tokens += std::ssize(task.prompt);
  batch.reused_tokens += std::ssize(task.prompt) - (batch.forest.rows() - rows_before);
  for (const Trajectory& sample : samples) add_runs(batch, task, sample, trained_runs(sample));
}

/// Counts the first samples of the group that the forest has room for.
std::ptrdiff_t fitting_samples(Forest forest, const Group& group, std::int64_t max_tokens) {
  add_prompt(forest, group.task, group.samples);
  const auto overflows = [&](const Trajectory& sample) {
    for (const TokenRun& run : trained_runs(sample)) {
      if (forest.rows() <= max_tokens) add_rows(forest, group.task, sample, run);
    }
    return forest.rows() > max_tokens;
  };
  return std::ranges::find_if(group.samples, overflows) - group.samples.begin();
}

std::deque<MicroBatch> pieces_of(const Task& task, const Trajectory& sample, std::int64_t max_tokens) {
  const std::vector<TokenRun> runs = trained_runs(sample);
  for (const TokenRun& run : runs) max_tokens = std::max(max_tokens, std::ssize(context_of(task, sample, run)));
  const std::int64_t all = return_of(task, sample).tokens;
  std::deque<MicroBatch> pieces;
  std::int64_t done = 0;
  for (auto first = runs.begin(), end = first; first != runs.end(); first = end) {
    MicroBatch& piece = pieces.emplace_back();
    add_prompt(piece.forest, task, {&sample, 1});
    Forest trial = piece.forest;
    end = std::find_if(first, runs.end(), [&](const TokenRun& run) {
      add_rows(trial, task, sample, run);
      return trial.rows() > max_tokens;
    });
    add_runs(piece, task, sample, {first, end});
    piece.earlier_tokens = std::exchange(done, done + piece.trained_tokens());
    piece.later_tokens = all - done;
  }
  return pieces;
}

}  // namespace

MicroBatch take_micro_batch(std::deque<Group>& groups, std::int64_t max_tokens) {
  MicroBatch batch;
  for (bool is_first = true; !groups.empty(); is_first = false) {
    auto& [task, samples, dropped] = groups.front();
    auto end = samples.begin() + fitting_samples(batch.forest, groups.front(), max_tokens);
    if (end != samples.end() && !is_first) break;
    if (end == samples.begin() && !samples.empty()) ++end;
    add_group(batch, task, {samples.begin(), end});
    samples.erase(samples.begin(), end);
    if (!samples.empty()) break;
    groups.pop_front();
  }
  return batch;
}

std::deque<MicroBatch> take_pieces(std::deque<Group>& groups, std::int64_t max_tokens) {
  std::deque<MicroBatch> pieces;
  auto& [task, samples, dropped] = groups.front();
  if (!samples.empty() && !samples.front().branches.empty()) pieces = pieces_of(task, samples.front(), max_tokens);
  if (pieces.size() > 1) {
    samples.erase(samples.begin());
    if (samples.empty()) groups.pop_front();
  } else {
    pieces.clear();
    pieces.push_back(take_micro_batch(groups, max_tokens));
  }
  return pieces;
}

std::deque<MicroBatch> pack(std::vector<Group> groups, std::int64_t max_tokens) {
  std::deque<Group> pending(std::make_move_iterator(groups.begin()), std::make_move_iterator(groups.end()));
  std::deque<MicroBatch> batches;
  while (!pending.empty()) {
    for (MicroBatch& batch : take_pieces(pending, max_tokens)) {
      if (batch.trained_tokens() > 0) batches.push_back(std::move(batch));
    }
  }
  return batches;
}

MicroBatch idle_micro_batch() {
  MicroBatch batch{.idle = true};
  add_group(batch, {.prompt = {0}}, std::vector{Trajectory{{0}, {0}, {0}, {1}}});
  return batch;
}

}  // namespace troupe
