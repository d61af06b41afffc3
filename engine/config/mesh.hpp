#pragma once

#include <troupe/engine/config/run_config.hpp>
#include <troupe/models/share.hpp>

namespace troupe {

/// One trainer rank's place. Neighbouring ranks are the tensor-parallel ranks of one replica. Replicas compute
/// different rows, and sum their gradients. Neighbouring replicas may divide the rows of one batch, and may divide the
/// experts.
class Mesh {
 public:
  Mesh(const RunConfig::Trainer& settings, std::int64_t rank)
      : replica{rank / settings.tensor_parallel, settings.ranks / settings.tensor_parallel},
        tp_rank{rank % settings.tensor_parallel, settings.tensor_parallel},
        cp_rank(within(settings.context_parallel)),
        batch(across(settings.context_parallel)),
        ep_rank(within(settings.expert_parallel)),
        expert_replica(across(settings.expert_parallel)),
        shards_state_(settings.shard != "none" && replica.count > 1),
        shards_all_(settings.shard == "full") {}

  /// Whether the replicas divide gradients and optimizer state.
  bool shards_state() const { return shards_state_; }
  /// Whether a stage's parameters are there only while it is computed.
  bool shards_all() const { return shards_all_; }
  /// Whether replicas with different batches meet in every pass, and so need as many.
  bool meets_in_passes() const { return shards_state_ || ep_rank.count > 1; }
  /// Whether ranks must agree on their passes.
  bool in_lockstep() const { return meets_in_passes() || shares_batch(); }
  /// Whether several ranks get the same batch. They have the same scores, which only the first of them counts.
  bool shares_batch() const { return tp_rank.count > 1 || cp_rank.count > 1; }
  bool counts_batch() const { return tp_rank.index == 0 && cp_rank.index == 0; }

  /// Returns the share that this rank holds between two passes.
  Share share() const { return {tp_rank, shards_state_ ? replica : Cut{}, shards_all_ ? replica : Cut{}, ep_rank}; }
  /// Counts the different shares. Rank r has the same as rank r modulo this count, and that many first ranks together
  /// hold a whole checkpoint.
  std::int64_t shares() const { return tp_rank.count * (shards_state_ ? replica : ep_rank).count; }

  Cut replica, tp_rank;
  /// These are its place among the replicas that have the same batch, and which of a step's batches that is.
  Cut cp_rank, batch;
  /// These say which experts it has, and its place among the replicas that have the same.
  Cut ep_rank, expert_replica;

 private:
  Cut within(std::int64_t neighbours) const { return {replica.index % neighbours, neighbours}; }
  Cut across(std::int64_t neighbours) const { return {replica.index / neighbours, replica.count / neighbours}; }

  bool shards_state_, shards_all_;
};

}  // namespace troupe
