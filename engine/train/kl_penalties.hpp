#pragma once

#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/train/advantages.hpp>
#include <troupe/engine/trajectory/packer.hpp>

namespace troupe {

/// A KL term in the reward, for one replica and step. It changes the advantages of whole groups, wherever their samples
/// are, so every micro-batch is measured before any is trained on.
class KlPenalties {
 public:
  /// `groups` are all that this replica has.
  KlPenalties(const Algorithm& algorithm, const std::vector<Group>& groups);

  std::size_t measured() const { return surpluses_.size(); }
  /// `estimates` has an entry per trained token of the next micro-batch.
  void add(const MicroBatch& batch, std::span<const float> estimates);
  /// Waits for the other replicas, if there are any, and sets the advantages of the micro-batches that were measured.
  void apply(std::deque<MicroBatch>& batches, Collectives* replicas, const Mesh& mesh) const;

 private:
  const Algorithm& algorithm_;
  /// The samples that only count in a baseline come first, and then those of the micro-batches.
  std::vector<Return> returns_;
  std::size_t untrained_ = 0;
  /// Each micro-batch has one for each of its tokens.
  std::vector<std::vector<double>> surpluses_;
  /// The latest sample has paid this much so far. Its next piece goes on from there.
  double paid_ = 0;
};

}  // namespace troupe
