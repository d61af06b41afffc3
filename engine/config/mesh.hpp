#pragma once

#include <troupe/engine/config/run_config.hpp>
#include <troupe/models/share.hpp>

namespace troupe {

/// One trainer rank's place. Neighbouring ranks are the tensor-parallel ranks of one replica, and train on the same
/// tokens. Replicas train on different ones.
class Mesh {
 public:
  Mesh(const RunConfig::Trainer& settings, std::int64_t rank)
      : replica{rank / settings.tensor_parallel, settings.ranks / settings.tensor_parallel},
        tp_rank{rank % settings.tensor_parallel, settings.tensor_parallel},
        shards_state_(settings.shard != "none" && replica.count > 1),
        shards_all_(settings.shard == "full") {}

  /// Whether the replicas divide gradients and optimizer state, and so meet in every pass.
  bool shards_state() const { return shards_state_; }
  /// Whether a stage's parameters are there only while it is computed.
  bool shards_all() const { return shards_all_; }
  /// Whether ranks must agree on their passes.
  bool in_lockstep() const { return shards_state_ || tp_rank.count > 1; }

  /// What this rank holds between two passes.
  Share share() const { return {tp_rank, shards_state_ ? replica : Cut{}, shards_all_ ? replica : Cut{}}; }
  /// How many different shares there are. Rank r has the same as rank r modulo this, and the first have a checkpoint
  /// between them.
  std::int64_t shares() const { return tp_rank.count * (shards_state_ ? replica.count : 1); }

  Cut replica, tp_rank;

 private:
  bool shards_state_, shards_all_;
};

}  // namespace troupe
