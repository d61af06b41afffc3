#pragma once

#include <string>
#include <vector>

#include <troupe/engine/monitor/timeline.hpp>
#include <troupe/engine/plan/plan.hpp>

namespace troupe {

/// Appends to the run folder's JSON Lines files, a whole line per write.
class RunLog {
 public:
  explicit RunLog(const Plan& plan);

  /// Each returns the line that it wrote to metrics.jsonl, validation.jsonl or events.jsonl.
  Json write(const StepRecord& record, const BusySeconds& busy);
  Json write(const HeldOutRecord& record);
  Json write(const Event& event);
  /// Waits until all lines are on the disk.
  void sync();

 private:
  void write_samples(const Group& group);

  const Plan& plan_;
  File metrics_, rollouts_, dropped_, validation_, events_;
};

}  // namespace troupe
