#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include <troupe/engine/trajectory/run_event.hpp>

namespace troupe {

/// Changes a job while it runs. Any thread may use a copy. No call waits, and after the job's end none has an effect.
class Control {
 public:
  /// This type is internal.
  struct Wishes;

  Control() = default;

  /// Adds a sampler on this host. The sampler gets the newest weights, and is not replaced if it is lost.
  void add_rollout_worker() const;
  /// Saves the steps that are finished, and ends the run.
  void stop() const;

 private:
  explicit Control(std::shared_ptr<Wishes> wishes) : wishes_(std::move(wishes)) {}

  std::shared_ptr<Wishes> wishes_;
};

/// A listener is called by one thread at a time, and the logs wait for it. An exception from it stops the run.
using Listener = std::function<void(const RunEvent& event, const Control& control)>;

}  // namespace troupe
