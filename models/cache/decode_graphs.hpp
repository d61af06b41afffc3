#pragma once

#include <memory>
#include <optional>
#include <span>

#include <troupe/models/cache/state.hpp>
#include <troupe/models/decoder.hpp>

namespace troupe {

/// A GPU's decode steps as recorded graphs, one for each padded size of batch. A replay spares some hundred launches.
///
/// A graph holds the addresses of the weights. A sampler's two copies stay where they are and take turns, so each has
/// its own graphs, and a swap neither copies nor records anything.
class DecodeGraphs {
 public:
  virtual ~DecodeGraphs() = default;

  /// Returns the draws and the routes of all rows, which are valid until the next call. Returns nothing if no graph was
  /// recorded for these weights or for so many rows. The logits are a temporary, so all graphs share their memory.
  virtual std::optional<StepOutput> run(const Parameters& parameters, const StepInput& input,
                                        const PagedBatch& batch) = 0;
};

/// Records the steps of up to `max_rows` rows for each copy of the weights, whose values do not matter yet. Returns
/// null where the device cannot run them. Throws c10::OutOfMemoryError, and then keeps none.
///
/// While this records, LibTorch's allocator does not free its cache for any thread. So no trainer in this process may
/// be at work on that GPU.
std::unique_ptr<DecodeGraphs> record_decode_graphs(std::span<const Parameters* const> copies, const CachedState& cache,
                                                   std::int64_t max_rows);

}  // namespace troupe
