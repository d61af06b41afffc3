#pragma once

#include <troupe/io/formats/json.hpp>
#include <troupe/io/formats/tensorboard.hpp>

namespace troupe {

/// The numbers of metrics.jsonl and validation.jsonl, for TensorBoard.
class Board {
 public:
  /// Replaces the event file of any earlier start by one with what the logs hold now, so no step is in it twice.
  Board(const fs::path& run_folder, double now);

  void step(const Json& metrics, double time) { write(metrics, "", time); }
  void held_out(const Json& result, double time) { write(result, "validation/", time); }

 private:
  void write(const Json& line, const std::string& prefix, double time);

  TensorBoardFile file_;
};

}  // namespace troupe
