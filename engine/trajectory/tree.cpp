#include <algorithm>
#include <ranges>
#include <set>

#include <troupe/engine/trajectory/tree.hpp>

namespace troupe {
namespace {

void follow(Trajectory& sample, std::int64_t parent) {
  if (parent != std::ssize(sample.tokens) - 1) sample.branches.push_back({std::ssize(sample.tokens), parent});
}

void extend(auto& column, const auto& more) { column.insert(column.end(), more.begin(), more.end()); }

}  // namespace

std::vector<TokenRun> runs_of(const Trajectory& sample) {
  std::vector<TokenRun> runs{{}};
  for (const auto [first, parent] : sample.branches) {
    runs.back().end = first;
    runs.push_back({first, 0, parent});
  }
  runs.back().end = std::ssize(sample.tokens);
  return runs;
}

std::vector<std::int32_t> path_to(const Trajectory& sample, std::int64_t last, std::span<const std::int32_t> prompt) {
  std::vector<std::span<const std::int32_t>> parts;
  while (last >= 0) {
    const auto next = std::ranges::upper_bound(sample.branches, last, {}, &Branch::first);
    const auto [first, parent] = next == sample.branches.begin() ? Branch() : *std::prev(next);
    parts.push_back(std::span(sample.tokens).subspan(first, last + 1 - first));
    last = parent;
  }
  std::vector<std::int32_t> path(prompt.begin(), prompt.end());
  for (const auto part : std::views::reverse(parts)) extend(path, part);
  return path;
}

std::span<const std::int32_t> after_opening(const Trajectory& sample) {
  return std::span(sample.tokens).subspan(sample.turns.empty() ? 0 : sample.turns.front().first);
}

std::int64_t leaves_of(const Trajectory& sample) {
  std::set<std::int64_t> ends;
  for (const auto [first, end, parent] : runs_of(sample)) {
    ends.erase(parent);
    if (end > first) ends.insert(end - 1);
  }
  return std::ssize(ends);
}

TreeMatch match_path(const Trajectory& sample, std::span<const std::int32_t> sequence) {
  // These are the runs that lie on a matching path: where each one's match ends, and how far that is in the sequence.
  std::vector<std::pair<std::int64_t, TreeMatch>> matched{{-1, {}}};
  TreeMatch best;
  for (const auto [first, end, parent] : runs_of(sample)) {
    const TreeMatch above =
        std::prev(std::ranges::upper_bound(matched, parent, {}, [](const auto& one) { return one.first; }))->second;
    if (parent > above.last) continue;
    const std::int64_t depth = above.tokens - (above.last - parent);
    const auto own = std::span(sample.tokens).subspan(first, end - first);
    const std::int64_t same = std::ranges::mismatch(own, sequence.subspan(depth)).in1 - own.begin();
    if (same == 0) continue;
    matched.emplace_back(first, TreeMatch{first + same - 1, depth + same});
    if (depth + same >= best.tokens) best = matched.back().second;
  }
  return best;
}

std::int64_t add_context(Trajectory& sample, std::span<const std::int32_t> context, std::int64_t version) {
  const auto [last, tokens] = match_path(sample, context);
  if (tokens == std::ssize(context)) return last;
  follow(sample, last);
  extend(sample.tokens, context.subspan(tokens));
  sample.logprobs.resize(sample.tokens.size(), 0);
  sample.versions.resize(sample.tokens.size(), version);
  sample.loss_mask.resize(sample.tokens.size(), 0);
  return std::ssize(sample.tokens) - 1;
}

void add_turn(Trajectory& sample, std::int64_t parent, const Trajectory& completion) {
  follow(sample, parent);
  const std::int64_t first = std::ssize(sample.tokens);
  extend(sample.tokens, completion.tokens);
  extend(sample.logprobs, completion.logprobs);
  extend(sample.versions, completion.versions);
  sample.loss_mask.resize(sample.tokens.size(), 1);
  sample.turns.push_back({first, std::ssize(sample.tokens)});
}

void share_prompt(Group& group) {
  auto played = std::views::filter(group.samples, [](const Trajectory& sample) { return !sample.turns.empty(); });
  std::vector<std::int32_t>& prompt = group.task.prompt;
  if (played.empty()) return;
  prompt = played.front().tokens;
  for (const Trajectory& sample : played) {
    std::int64_t shared = std::ranges::mismatch(prompt, sample.tokens).in1 - prompt.begin();
    for (const Branch& branch : sample.branches) shared = std::min(shared, branch.parent + 1);
    prompt.resize(std::min(shared, sample.turns.front().first));
  }
  const std::int64_t count = std::ssize(prompt);
  const auto shorten = [&](auto&... columns) { (columns.erase(columns.begin(), columns.begin() + count), ...); };
  for (Trajectory& sample : played) {
    shorten(sample.tokens, sample.logprobs, sample.versions, sample.loss_mask);
    for (Branch& branch : sample.branches) branch = {branch.first - count, branch.parent - count};
    for (Turn& turn : sample.turns) turn = {turn.first - count, turn.end - count};
  }
}

}  // namespace troupe
