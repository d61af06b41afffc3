#pragma once

#include <deque>

#include <troupe/engine/train/gradients.hpp>
#include <troupe/engine/train/optimizer.hpp>
#include <troupe/engine/train/sharded_model.hpp>
#include <troupe/models/pass.hpp>

namespace troupe {

/// A CPU computes norms and activations again in the time that it would take to fetch them from memory.
Recompute recompute_of(const RunConfig::Trainer& settings, bool is_cpu = false);

/// Returns the options of a pass over `model` that only goes forward.
PassOptions forward_pass(ShardedModel& model, const RankGroups& groups, const LayerHook& between_layers);

/// One rank's share of a model that is trained, with its gradients and its optimizer. The policy is one, and so is a
/// critic.
class Learner {
 public:
  /// `spec`, `config` and `groups` must outlive it. Its tensors' names start with `prefix`.
  Learner(const ModelSpec& spec, const RunConfig& config, const RankGroups& groups, std::int64_t updates,
          at::Device device, const std::string& prefix = "");

  ShardedModel& model() { return model_; }
  const ShardedModel& model() const { return model_; }
  /// Returns the weights and the moments as of the last whole step.
  std::vector<Weights*> state();
  /// Counts the updates up to the last whole step.
  std::int64_t updates() const { return remembered_updates_.value_or(optimizer_.updates()); }
  /// Throws if the weights of the last whole step have overflowed.
  void check_weights(std::int64_t version);
  void offload();

  /// Returns the options of a pass that adds to the gradients. No other follows one that `is_last` before their sum.
  PassOptions training_pass(const LayerHook& between_layers, bool is_last);
  /// Waits for the other ranks, until this one has its share of the summed gradients.
  void sum_gradients();
  /// Returns the sum of squares of those summed gradients that no lower rank has too.
  double own_squares();
  /// Updates the weights with the summed gradients over `divisor`, which together have this `norm`.
  void update(double rate, double norm, double divisor);
  void clear_gradients();

  /// Copies the state off the device, before an update in mid-step. A stop then saves that copy, until forget().
  void remember();
  void forget() { remembered_updates_.reset(); }

 private:
  Gradients& gradients();

  const ModelSpec& spec_;
  const RunConfig& config_;
  const RankGroups& groups_;
  Mesh mesh_;
  at::Device device_;
  std::string prefix_;
  ShardedModel model_;
  Optimizer optimizer_;
  std::unique_ptr<Gradients> gradients_;
  std::deque<Weights> remembered_;
  std::optional<std::int64_t> remembered_updates_;
};

}  // namespace troupe
