#pragma once

#include <string>

#include <troupe/engine/run/plan.hpp>
#include <troupe/engine/run/records.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {

/// Shows a run on stderr: one live line on a terminal, or else a line per step.
class Progress {
 public:
  explicit Progress(const Plan& plan);

  /// `metrics` and `result` are lines of the logs.
  void step(const Json& metrics, const StepReport& report);
  void held_out(const Json& result);
  void event(const Event& event);
  void status(const Status& status);

 private:
  const Plan& plan_;
  Terminal terminal_;
  std::string last_step_;
  /// When the run began, or began again, and when it will end.
  double first_elapsed_, expected_end_ = 0;
  bool has_signal_ = false;
  int cluster_lines_ = 0;
};

/// The held-out reward and a few answers, from before training and after `step`. Empty if that was not scored.
std::string compare_validations(const fs::path& run_folder, std::int64_t step);

}  // namespace troupe
