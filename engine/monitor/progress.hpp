#pragma once

#include <string>

#include <troupe/engine/monitor/live_view.hpp>
#include <troupe/engine/plan/plan.hpp>

namespace troupe {

/// Shows a run on stderr: a live view on a terminal, or else a line per step.
class Progress {
 public:
  explicit Progress(const Plan& plan);

  /// `metrics` and `result` are lines of the logs.
  void step(const Json& metrics, const StepReport& report);
  /// Takes the metrics of a step from before a resume.
  void recall(const Json& metrics) { view_.step(metrics); }
  void held_out(const Json& result);
  void event(const Event& event);
  void status(const Status& status, const BusySeconds& busy);

 private:
  const Plan& plan_;
  Terminal terminal_;
  LiveView view_;
  int cluster_lines_ = 0;
};

/// Returns the held-out reward and a few answers, from before training and after `step`. It is empty if that step was
/// not scored.
std::string compare_validations(const fs::path& run_folder, std::int64_t step);

}  // namespace troupe
