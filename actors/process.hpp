#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <utility>

#include <troupe/engine/run/plan.hpp>
#include <troupe/engine/weights/staging.hpp>
#include <troupe/engine/weights/transfer.hpp>
#include <troupe/kernels/cpu/cores.hpp>

namespace troupe {

/// Hands things that cannot travel from one actor to another in the same process. The message carries the ticket.
template <class T>
class Cloakroom {
 public:
  std::int64_t put(T item) {
    const std::scoped_lock lock(mutex_);
    items_.emplace(next_, std::move(item));
    return next_++;
  }

  T take(std::int64_t ticket) {
    const std::scoped_lock lock(mutex_);
    auto node = items_.extract(ticket);
    ensure(!node.empty(), "a ticket is used once, in the process that gave it");
    return std::move(node.mapped());
  }

 private:
  std::mutex mutex_;
  std::map<std::int64_t, T> items_;
  std::int64_t next_ = 0;
};

/// A sink, and what keeps its memory alive should the receiver end in mid-transfer.
struct OwnedSink {
  WeightSink sink;
  std::shared_ptr<void> owner;
};

/// What the actors of one process share. Each member may be used from any thread.
struct Process {
  Process(Plan checked, bool show)
      : plan(std::move(checked)),
        show_progress(show),
        cores(static_cast<int>(plan.config.run.threads.value_or(available_cores()))),
        staging(ucx, static_cast<std::size_t>(plan.config.sync.bucket_mib * (1 << 20))) {}

  const Plan plan;
  const bool show_progress;
  CoreShare cores;
  const std::shared_ptr<ucx::Context> ucx = std::make_shared<ucx::Context>();
  Staging staging;
  Cloakroom<OwnedSink> sinks;
  Cloakroom<HeldBucket> buckets;
  Cloakroom<CheckpointTensors> checkpoints;
  /// Reaches a role in the middle of a pass over the model, which a message cannot.
  std::stop_source halting;
};

}  // namespace troupe
