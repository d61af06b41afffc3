#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

namespace troupe {

/// A line of the run's logs, as it is written.
struct RunEvent {
  /// "step" for metrics.jsonl, "validation" for validation.jsonl, or else the `event` of events.jsonl.
  std::string name;
  /// Of those first two; -1 for the rest.
  std::int64_t step = -1;
  std::string json;
};

/// Changes a job while it runs. Any thread may use a copy. No call waits, and after the job's end none has an effect.
class Control {
 public:
  /// Internal.
  struct Wishes;

  Control() = default;

  /// On this host. It gets the newest weights, and is not replaced if it is lost.
  void add_rollout_worker() const;
  /// Saves the steps that are finished, and ends the run.
  void stop() const;

 private:
  explicit Control(std::shared_ptr<Wishes> wishes) : wishes_(std::move(wishes)) {}

  std::shared_ptr<Wishes> wishes_;
};

/// One thread at a time calls it, and the logs wait for it. An exception stops the run.
using Listener = std::function<void(const RunEvent& event, const Control& control)>;

}  // namespace troupe
