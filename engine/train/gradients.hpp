#pragma once

#include <memory>

#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/train/rank_groups.hpp>
#include <troupe/models/parameters.hpp>

namespace troupe {

/// The gradients of one tensor-parallel rank, and their sum over the replicas. They start as zeros.
///
/// Such a rank computes one term of a block's output. So a parameter that all of them have, such as a norm's, gets one
/// term of its gradient in each. Those terms are summed once a step, which keeps its copies equal bit for bit.
class Gradients {
 public:
  virtual ~Gradients() = default;

  /// Call these around each stage of a backward pass, which adds to whole(). No pass follows the `last` in this step.
  virtual void enter(std::size_t stage) = 0;
  virtual void leave(std::size_t stage, bool last) = 0;
  /// Waits until own() holds the sums.
  virtual void finish_sum() = 0;

  const GradientSums& whole() const { return whole_; }
  /// Returns the rows that this rank updates.
  const GradientSums& own() const { return own_; }

 protected:
  GradientSums whole_, own_;
};

/// Every replica keeps all gradients, and they are summed once a step. `replicas` must outlive them, and is null for
/// one alone.
///
/// They are laid end to end in the order in which the backward pass finishes them, and cut into buckets of one size,
/// so a large gradient spans several. The order is fixed: every rank starts the same sums, whatever it has computed.
std::unique_ptr<Gradients> bucketed_gradients(const ModelSpec& spec, const RunConfig::Trainer& settings,
                                              Collectives* replicas, at::Device device = at::kCPU);

/// Each replica keeps its `rows`. A stage's gradients are whole only while it is computed, and are summed while the
/// next is. So all replicas have to run as many passes.
std::unique_ptr<Gradients> sharded_gradients(const ModelSpec& spec, Cut rows, Collectives& replicas, at::Device device);

/// Returns the gradients of one rank of the mesh. Those of its experts are summed only with the replicas that have the
/// same experts.
std::unique_ptr<Gradients> gradients_for(const ModelSpec& share, const RunConfig::Trainer& settings,
                                         const RankGroups& groups, at::Device device);

/// Returns the values of a contiguous float32 tensor.
inline std::span<float> values_of(const at::Tensor& tensor) {
  return {tensor.data_ptr<float>(), static_cast<std::size_t>(tensor.numel())};
}

}  // namespace troupe
