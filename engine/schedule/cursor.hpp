#pragma once

#include <deque>
#include <set>

#include <troupe/engine/trajectory/position.hpp>

namespace troupe {

/// Hands out the places of the data order, which runs on through the epochs, and knows which are done with.
class Cursor {
 public:
  /// `end` is the first place that it never gives.
  Cursor(const Position& start, std::int64_t end);

  bool empty() const { return (untaken_.empty() ? next_ : untaken_.front()) >= end_; }
  /// Takes and returns the first place that is neither done with nor taken.
  std::int64_t take();
  /// No place from this one on has been taken.
  std::int64_t next() const { return next_; }
  void finish(std::int64_t place) { open_.erase(place); }
  /// Returns what goes into Position::owed.
  std::vector<std::int64_t> overtaken() const;

 private:
  std::int64_t next_, end_;
  /// These are the places before next_ that are not done with, and those of them that are yet to be taken.
  std::set<std::int64_t> open_;
  std::deque<std::int64_t> untaken_;
};

}  // namespace troupe
