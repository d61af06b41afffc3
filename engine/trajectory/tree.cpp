#include <algorithm>
#include <ranges>
#include <set>

#include <troupe/engine/trajectory/tree.hpp>
#include <troupe/kernels/layouts.hpp>

namespace troupe {
namespace {

void follow(Trajectory& sample, std::int64_t parent) {
  if (parent != std::ssize(sample.tokens) - 1) sample.branches.push_back({std::ssize(sample.tokens), parent});
}

void extend(auto& column, const auto& more) { column.insert(column.end(), more.begin(), more.end()); }

Branch branch_of(const Trajectory& sample, std::int64_t token) {
  const auto next = std::ranges::upper_bound(sample.branches, token, {}, &Branch::first);
  return next == sample.branches.begin() ? Branch() : *std::prev(next);
}

std::int64_t parent_of(const Trajectory& sample, std::int64_t token) {
  const auto [first, parent] = branch_of(sample, token);
  return token == first ? parent : token - 1;
}

/// Returns `prompt`, and then what a column with `width` entries for each token has along a path.
template <class T>
std::vector<T> along_path(const Trajectory& sample, std::int64_t last, std::span<const T> column, std::size_t width,
                          std::span<const T> prompt) {
  std::vector<std::span<const T>> parts;
  while (last >= 0) {
    const auto [first, parent] = branch_of(sample, last);
    parts.push_back(column.subspan(first * width, (last + 1 - first) * width));
    last = parent;
  }
  std::vector<T> path(prompt.begin(), prompt.end());
  for (const auto part : std::views::reverse(parts)) extend(path, part);
  return path;
}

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
  return along_path<std::int32_t>(sample, last, sample.tokens, 1, prompt);
}

std::vector<std::uint16_t> routes_to(const Trajectory& sample, std::int64_t last,
                                     std::span<const std::uint16_t> prompt) {
  return along_path<std::uint16_t>(sample, last, sample.routes, sample.route_width(), prompt);
}

std::int64_t unrouted_tokens(const Trajectory& sample, std::int64_t last) {
  const std::size_t width = sample.route_width();
  std::int64_t count = 0;
  for (; last >= 0 && (width == 0 || sample.routes[last * width] == no_expert); last = parent_of(sample, last)) ++count;
  return count;
}

void fill_routes(Trajectory& sample, std::int64_t last, std::span<const std::uint16_t> routes) {
  const std::size_t width = sample.route_width();
  for (; !routes.empty(); routes = routes.first(routes.size() - width), last = parent_of(sample, last)) {
    ensure(last >= 0 && width > 0 && routes.size() >= width, "a path is as long as its routes");
    const auto own = std::span(sample.routes).subspan(last * width, width);
    std::ranges::transform(own, routes.last(width), own.begin(),
                           [](std::uint16_t old, std::uint16_t given) { return old == no_expert ? given : old; });
  }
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
  const std::size_t width = sample.route_width();
  extend(sample.tokens, context.subspan(tokens));
  sample.routes.resize(sample.tokens.size() * width, no_expert);
  sample.logprobs.resize(sample.tokens.size(), 0);
  sample.versions.resize(sample.tokens.size(), version);
  sample.loss_mask.resize(sample.tokens.size(), 0);
  return std::ssize(sample.tokens) - 1;
}

void add_turn(Trajectory& sample, std::int64_t parent, const Trajectory& completion) {
  follow(sample, parent);
  const std::int64_t first = std::ssize(sample.tokens);
  if (!completion.routes.empty()) sample.routes.resize(first * completion.route_width(), no_expert);
  extend(sample.routes, completion.routes);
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
  std::vector<std::uint16_t>& routes = group.task.routes = played.front().routes;
  const auto width = static_cast<std::int64_t>(played.front().route_width());
  for (const Trajectory& sample : played) {
    std::int64_t shared = std::ranges::mismatch(prompt, sample.tokens).in1 - prompt.begin();

    for (const Branch& branch : sample.branches) shared = std::min(shared, branch.parent + 1);
    prompt.resize(std::min(shared, sample.turns.front().first));
  }
  const std::int64_t count = std::ssize(prompt);
  routes.resize(count * width);
  const auto shorten = [&](auto&... columns) { (columns.erase(columns.begin(), columns.begin() + count), ...); };
  for (Trajectory& sample : played) {
    shorten(sample.tokens, sample.logprobs, sample.versions, sample.loss_mask);
    const auto own_routes = sample.routes.begin() + count * width;
    if (!std::equal(routes.begin(), routes.end(), sample.routes.begin()))
      sample.prompt_routes.assign(sample.routes.begin(), own_routes);
    sample.routes.erase(sample.routes.begin(), own_routes);
    for (Branch& branch : sample.branches) branch = {branch.first - count, branch.parent - count};
    for (Turn& turn : sample.turns) turn = {turn.first - count, turn.end - count};
  }
}

}  // namespace troupe
