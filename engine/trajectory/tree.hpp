#pragma once

#include <span>

#include <troupe/engine/trajectory/group.hpp>

/// These functions treat a trajectory as a tree of tokens.
namespace troupe {

/// Consecutive tokens of a trajectory, which go on from the one at `parent`. They last up to the next branch.
struct TokenRun {
  std::int64_t first = 0, end = 0, parent = -1;
};

std::vector<TokenRun> runs_of(const Trajectory& sample);

/// Returns the tokens of the path that ends at `last`, after `prompt`. With a `last` of -1 that is the prompt alone.
std::vector<std::int32_t> path_to(const Trajectory& sample, std::int64_t last,
                                  std::span<const std::int32_t> prompt = {});

/// Returns the routes of the path that ends at `last`.
std::vector<std::uint16_t> routes_to(const Trajectory& sample, std::int64_t last,
                                     std::span<const std::uint16_t> prompt = {});

/// Counts the tokens that have no route yet at the end of the path to `last`.
std::int64_t unrouted_tokens(const Trajectory& sample, std::int64_t last);

/// Gives these routes to the tokens at the end of the path to `last`, where they have none yet.
void fill_routes(Trajectory& sample, std::int64_t last, std::span<const std::uint16_t> routes);

/// Returns the tokens from the first turn on. Any before it are an opening that its group does not share.
std::span<const std::int32_t> after_opening(const Trajectory& sample);

/// Counts the tokens that no other follows. A sequence has one.
std::int64_t leaves_of(const Trajectory& sample);

/// The path that ends at the token `last` has these first `tokens` of a sequence.
struct TreeMatch {
  std::int64_t last = -1, tokens = 0;
};

/// Returns the longest match among the tokens of `sample`.
TreeMatch match_path(const Trajectory& sample, std::span<const std::int32_t> sequence);

/// Adds the tokens that the tree lacks for a path of `context`, as untrained ones. Returns the last token of that path.
std::int64_t add_context(Trajectory& sample, std::span<const std::int32_t> context, std::int64_t version);

/// Adds a turn after the token at `parent`. Its tokens are new ones even where a sibling has the same.
void add_turn(Trajectory& sample, std::int64_t parent, const Trajectory& completion);

/// Moves the untrained tokens that all samples begin with into the task's prompt.
void share_prompt(Group& group);

}  // namespace troupe
