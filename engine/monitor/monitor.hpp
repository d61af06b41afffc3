#pragma once

#include <optional>

#include <troupe/engine/monitor/board.hpp>
#include <troupe/engine/monitor/health.hpp>
#include <troupe/engine/monitor/progress.hpp>
#include <troupe/engine/monitor/run_log.hpp>
#include <troupe/engine/monitor/trace.hpp>

namespace troupe {

/// Turns what the roles tell it into the logs, TensorBoard's file, the trace, warnings, and the display.
class Monitor {
 public:
  /// A listener gets each line of the logs, with the event's name, or "step" or "validation".
  using Listener = std::function<void(const std::string& name, const Json& line)>;

  /// `plan` must outlive it. `own` is the event of its start. Times are Unix seconds.
  Monitor(const Plan& plan, const Event& own, bool show_progress, Listener listener);

  void handle(const Event& event, double now);
  void handle(const StepRecord& record, double now);
  void handle(const HeldOutRecord& record, double now);
  void handle(const Status& status, double now);
  void handle(const Doing& doing, double now);
  /// Waits until all lines of the logs are on the disk.
  void sync() { log_.sync(); }
  /// Ends the trace.
  void close(double now);

 private:
  void trace(const Event& event);
  void warn(std::string text, std::int64_t step, double now);

  const Plan& plan_;
  Event own_;
  Listener listener_;
  RunLog log_;
  Board board_;
  TraceFile trace_;
  Timeline timeline_;
  Health health_;
  std::optional<Progress> progress_;
  /// These are the totals at the end of the last step.
  BusySeconds busy_;
  double step_ended_ = 0;
};

}  // namespace troupe
