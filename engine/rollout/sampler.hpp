#pragma once

#include <optional>
#include <utility>
#include <vector>

#include <troupe/engine/rollout/recorder.hpp>
#include <troupe/engine/rollout/route_store.hpp>
#include <troupe/engine/rollout/scheduler.hpp>
#include <troupe/kernels/sampling/sampling.hpp>
#include <troupe/models/cache/kv_cache.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

class SamplerRanks;
struct RunConfig;

/// Generates completions with continuous batching. A step is schedule, run, draw.
class Sampler {
 public:
  /// `model` and `config` must outlive it. The last two arguments are as in Scheduler::Options.
  Sampler(const Model& model, const RunConfig& config, CacheSize size, std::int64_t max_episodes = 0,
          std::int64_t kept_branches = Scheduler::Options().kept_branches);

  /// Returns the scheduler, which takes tasks and says when the weights may change.
  Scheduler& scheduler() { return scheduler_; }

  /// On a GPU, takes the KV cache's memory and records the decode steps for these copies of the weights, as
  /// record_decode_graphs() says. The graphs last until the cache is released. Returns false if there is no memory for
  /// them.
  bool record_graphs(std::span<const Parameters* const> copies);

  /// From now on it records its products for a trainer. `recordings` must outlive it.
  void record_into(Recordings& recordings, RecordingSize size) { recorder_.emplace(recordings, model_.spec, size); }

  /// Draws one more token for every running completion. `weights` are the scheduler's version. Returns the groups that
  /// this completes, or nothing if there was no work that could run. By then the device has finished with the weights.
  /// With `ranks`, `weights` are the share of the first rank.
  std::optional<std::vector<Group>> step(const Parameters& weights, const LayerHook& between_layers = {},
                                         const SamplerRanks* ranks = nullptr);

  /// Gives the memory of the KV cache back until the next step. The scheduler must have no work.
  void release_cache();

  std::int64_t tokens_drawn() const { return tokens_drawn_; }

 private:
  /// Gives what draws from each output the route of that row, or at first those of its prompt.
  void note_routes(const Scheduler::Step& step, std::span<const std::int64_t> outputs,
                   std::span<const std::uint16_t> routes);
  /// `prompt` is what precedes the sample.
  void append(Trajectory& sample, Draw draw, std::span<const std::int32_t> prompt, const Sampling& sampling) const;

  const Model& model_;
  const RunConfig& config_;
  Scheduler scheduler_;
  CacheSize size_;
  std::optional<KvCache> cache_;
  /// It is null unless routes are to be replayed.
  std::unique_ptr<RouteStore> routes_;
  std::optional<Recorder> recorder_;
  std::int64_t tokens_drawn_ = 0;
};

}  // namespace troupe
