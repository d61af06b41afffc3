#pragma once

#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// In a run with tools: what the model has said since the prompt, or since the last Reply.
struct Turn {
  /// Without its prompt.
  Task task;
  std::int64_t sample = 0;
  std::vector<std::int32_t> tokens;
  Stop stop = Stop::none;
  /// The tokens that the episode has left.
  std::int64_t room = 0;

  TROUPE_WIRE(task, sample, tokens, stop, room)
};

/// The tools' tokens, after which the model goes on; or else why the episode ends, and what goes into its Trajectory.
struct Reply {
  std::int64_t task = 0, sample = 0;
  std::vector<std::int32_t> tokens;
  Stop stop = Stop::none;
  std::string messages, notes;
  double reward = 0;
  std::vector<Figure> details;
  /// Above 0, the episode first goes back to this many of its tokens, since its instance could not be rebuilt.
  std::int64_t rewind_to = 0;

  TROUPE_WIRE(task, sample, tokens, stop, messages, notes, reward, details, rewind_to)
};

}  // namespace troupe
