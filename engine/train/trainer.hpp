#pragma once

#include <deque>
#include <limits>
#include <vector>

#include <troupe/engine/train/optimizer.hpp>
#include <troupe/engine/train/packer.hpp>
#include <troupe/engine/train/step_report.hpp>
#include <troupe/engine/weights/transfer.hpp>

namespace troupe {

/// The weights, gradients and optimizer of a run. A step adds groups as they arrive, runs their micro-batches, and
/// finishes. Gradients are summed, and divided by the step's token count only at the end, when that is known.
class Trainer {
 public:
  struct Start {
    std::int64_t step = 0, updates = 0, last_step = 0;
  };

  /// `spec` and `config` must outlive it. Its weights are undefined until they have gone through sink().
  Trainer(const ModelSpec& spec, const RunConfig& config, Start start);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer() = default;

  /// Takes the weights, and the optimizer's moments.
  WeightSink sink();

  void add(std::vector<Group> groups);
  bool has_work() const { return !pending_.empty(); }
  void run_micro_batch(const LayerHook& between_layers = {});
  /// Updates the weights, unless no token was trainable or the gradient is not finite. Throws if that goes on.
  StepReport finish_step();

  /// Throws if the weights have overflowed, so that they never replace a checkpoint.
  void check_weights() const;

  /// The number of finished steps.
  std::int64_t version() const { return version_; }
  std::int64_t updates() const { return optimizer_.updates(); }
  const Weights& weights() const { return weights_; }
  TensorSources moments(bool copy);

 private:
  struct Sums {
    std::int64_t trainable = 0, computed = 0, micro_batches = 0;
    double loss = 0, entropy = 0, clipped = 0, gap = 0, seconds = 0;
    double on_policy_gap = std::numeric_limits<double>::quiet_NaN();
  };

  const RunConfig& config_;
  Weights weights_;
  Optimizer optimizer_;
  std::int64_t version_, last_step_, skipped_in_a_row_ = 0;
  std::deque<Group> pending_;
  Sums sums_;
};

}  // namespace troupe
