#pragma once

#include <string>
#include <vector>

#include <troupe/engine/trajectory/records.hpp>

namespace troupe {

/// Plays the episodes of an Episodes: with the run's tools, or with its agent. One thread uses it, and no method
/// blocks.
class Player {
 public:
  struct News {
    /// The events have no time yet.
    std::vector<Event> events;
    /// It says why the run cannot go on, or is empty.
    std::string failure;
  };

  Player() = default;
  Player(const Player&) = delete;
  Player& operator=(const Player&) = delete;
  virtual ~Player() = default;

  virtual void play(std::int64_t episode) = 0;
  /// Handles what other threads have left for it. Call it when it has asked to be woken, and a few times a second.
  virtual News take() = 0;
  /// Whether any episode waits for the user's code.
  virtual bool is_busy() const = 0;
};

}  // namespace troupe
