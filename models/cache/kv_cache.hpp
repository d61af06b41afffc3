#pragma once

#include <troupe/models/cache/decode_graphs.hpp>

namespace troupe {

/// The pages of every attention layer's keys and values, and the slots of every recurrent layer's state. On the CPU,
/// memory is taken up only as they are first used.
class KvCache {
 public:
  /// `options` are those of the weights.
  KvCache(const StateSpec& spec, CacheSize size, const at::TensorOptions& options);

  /// From now on decode steps with these copies of the weights run as graphs, where the device has them. See
  /// record_decode_graphs().
  void record_graphs(std::span<const Parameters* const> copies, std::int64_t max_rows);

  /// Adds the rows of `input` to the cache, and returns the model's results. With a `tp_group` among the options, all
  /// its ranks do so, and each gets the whole logits.
  StepOutput extend(const Parameters& parameters, const StepInput& input, const PagedBatch& batch,
                    const PassOptions& options = {});

 private:
  CachedState state_;
  std::unique_ptr<DecodeGraphs> graphs_;
};

}  // namespace troupe
