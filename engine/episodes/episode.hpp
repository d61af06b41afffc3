#pragma once

#include <set>
#include <span>

#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// What the model has been shown in one episode, and what it has said. A context that earlier turns begin is stored
/// once. Turns are numbered as they begin, and may end in any order.
class Episode {
 public:
  std::int64_t begin_turn(std::span<const std::int32_t> prompt);
  /// `prompt_routes` are those of the last tokens of its prompt. A token keeps the first route that it gets.
  void end_turn(std::int64_t turn, Trajectory completion, std::span<const std::uint16_t> prompt_routes = {});
  /// The turn is not trained, since its client never got it. A later one with its prompt makes the same draws.
  void drop(std::int64_t turn);

  bool is_dropped(std::int64_t turn) const { return turns_.at(turn).is_dropped; }
  std::int64_t turns() const { return std::ssize(turns_); }
  std::vector<std::int32_t> prompt_of(std::int64_t turn) const;
  /// Returns its prompt and its completion.
  std::vector<std::int32_t> ids_of(std::int64_t turn) const;
  const Trajectory& completion_of(std::int64_t turn) const { return turns_.at(turn).completion; }
  /// Counts the last tokens of its prompt whose routes are needed. The very last is always among them.
  std::int64_t unrouted(std::int64_t turn) const;
  /// This number depends on the turn's prompt, and differs between turns that have the same.
  std::int64_t seed_of(std::int64_t turn) const;
  /// Counts the branches that the episode would have after a turn with this prompt.
  std::int64_t branches_with(std::span<const std::int32_t> prompt) const;

  /// Returns the turns that have ended and are not dropped, in the order in which they began, with the texts of the
  /// last and with the episode's figures. It starts at the first token of the first prompt.
  Trajectory trajectory() const;

 private:
  /// These are the checksum of a prompt, and which of the turns with that prompt is meant.
  using Draws = std::pair<std::uint64_t, std::int64_t>;

  struct Record {
    /// It is the last token of its prompt, in `tree_`.
    std::int64_t prompt_end;
    Draws draws;
    Trajectory completion;
    bool is_dropped = false;
  };

  Trajectory tree_;
  std::vector<Record> turns_;
  std::set<Draws> used_draws_;
};

}  // namespace troupe
