#pragma once

#include <cstdint>
#include <vector>

#include <troupe/engine/config/own_parts.hpp>
#include <troupe/engine/trajectory/position.hpp>

namespace troupe {

struct RunConfig;

/// Divides each step's groups among the replicas, as they arrive, so that these compute about as many tokens.
///
/// A group goes whole to the replica with the fewest. Those of a step's last batch are then split where that ends the
/// step sooner, although each part repeats the prompt. Groups that would give no gradient go to nobody.
///
/// Ranks in lockstep wait for each other in every pass. For them it holds groups back until each replica can fill a
/// micro-batch, and balances each batch by itself.
class BatchBalancer {
 public:
  explicit BatchBalancer(const RunConfig& config, const OwnParts& own = {});

  /// Returns a batch for each replica, which may have no groups. It returns no batches while it holds the groups back.
  std::vector<Batch> divide(Batch batch);

 private:
  /// Moves samples from the busiest replica to the idlest. Returns false if that gains nothing.
  bool even_out(std::vector<Batch>& shares);

  bool needs_signal_, in_lockstep_;
  std::int64_t micro_batch_tokens_;
  /// These are the tokens of each replica, since they last waited for each other.
  std::vector<std::int64_t> tokens_;
  std::int64_t trainable_ = 0, samples_ = 0;
  std::vector<Group> held_;
};

}  // namespace troupe
