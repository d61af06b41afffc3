#pragma once

#include <functional>
#include <memory>

#include <troupe/engine/trajectory/position.hpp>

namespace troupe {

/// Asks a program's source for the picks from `first` up to `end`. It has all that a new worker needs to answer it.
struct PickCall {
  /// It is one more than that of the last call that was answered.
  std::int64_t id = 0;
  bool has_saved = false;
  std::string saved;
  std::int64_t first = 0, end = 0;
  std::vector<SourceState::DueResult> due;

  TROUPE_WIRE(id, has_saved, saved, first, end, due)
};

struct Picks {
  std::int64_t id = 0;
  std::vector<Pick> picks;
  std::string saved;

  TROUPE_WIRE(id, picks, saved)
};

/// The worker's side of those calls. A call that comes twice, or after one that it has missed, gets a new source.
class SourceRunner {
 public:
  explicit SourceRunner(std::function<std::unique_ptr<Source>()> make) : make_(std::move(make)) {}

  Picks answer(const PickCall& call);

 private:
  std::function<std::unique_ptr<Source>()> make_;
  std::unique_ptr<Source> source_;
  /// A call that goes on from its last answer has this id and state.
  std::int64_t next_id_ = -1;
  std::string saved_;
};

}  // namespace troupe
