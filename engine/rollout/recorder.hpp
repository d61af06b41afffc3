#pragma once

#include <troupe/engine/rollout/scheduler.hpp>
#include <troupe/models/recording.hpp>

namespace troupe {

/// Records a sampler's steps for the trainer in its process. It knows the node of each token in the KV cache, so a
/// prompt that shares another's pages shares its recorded rows too.
class Recorder {
 public:
  /// `recordings` and `spec` must outlive it.
  Recorder(Recordings& recordings, const ModelSpec& spec, RecordingSize size)
      : recordings_(recordings), spec_(spec), size_(size) {}

  /// Calls `run` with the hook for this step, which is empty if there is nothing to record.
  void record(const Scheduler::Step& step, std::int64_t version, const std::function<void(LinearHook)>& run);

 private:
  /// Returns the node of the last token of the run.
  std::int32_t& last_node(const PagedBatch& batch, PageRun run);

  Recordings& recordings_;
  const ModelSpec& spec_;
  RecordingSize size_;
  std::int64_t version_ = -1;
  std::vector<std::int32_t> by_slot_;
};

}  // namespace troupe
