#pragma once

#include <deque>
#include <limits>
#include <vector>

#include <troupe/engine/schedule/position.hpp>
#include <troupe/engine/train/gradients.hpp>
#include <troupe/engine/train/optimizer.hpp>
#include <troupe/engine/train/packer.hpp>
#include <troupe/engine/train/step_report.hpp>
#include <troupe/engine/weights/sink.hpp>

namespace troupe {

/// The weights, gradients and optimizer of one rank. A step adds batches as they arrive, runs their micro-batches, and
/// finishes. Gradients are summed, over the ranks too, and divided by the step's token count only at the end, when that
/// is known.
class Trainer {
 public:
  struct Start {
    std::int64_t step = 0, updates = 0, last_step = 0;
  };

  /// `spec` and `config` must outlive it. Its weights are undefined until targets() are filled. A rank alone has no
  /// `ranks`.
  Trainer(const ModelSpec& spec, const RunConfig& config, Start start, std::unique_ptr<Collectives> ranks = nullptr);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer() = default;

  /// The weights, and the optimizer's moments.
  std::vector<WeightTarget> targets();

  /// Takes a batch from the dealer.
  void add(Batch batch);
  bool has_work() const { return !pending_.empty(); }
  void run_micro_batch(const LayerHook& between_layers = {});
  /// Whether the step's last batch has come.
  bool has_all_batches() const { return has_all_batches_; }
  /// Waits for the other ranks, until this one has the step's whole gradient. If that throws, the weights are intact.
  void reduce();
  /// Then updates the weights, unless no token was trainable or the gradient is not finite. Throws if that goes on.
  StepReport finish_step();

  /// Throws if the weights have overflowed, so that they never replace a checkpoint.
  void check_weights() const;

  /// The number of finished steps.
  std::int64_t version() const { return version_; }
  std::int64_t updates() const { return optimizer_.updates(); }
  const Weights& weights() const { return weights_; }

 private:
  struct Sums {
    void add(const Sums& other);

    std::int64_t computed = 0, micro_batches = 0;
    double loss = 0, entropy = 0, clipped = 0, gap = 0, seconds = 0, reduce_seconds = 0, peak_memory_mib = 0;
    double on_policy_gap = std::numeric_limits<double>::quiet_NaN();

    TROUPE_WIRE(computed, micro_batches, loss, entropy, clipped, gap, seconds, reduce_seconds, peak_memory_mib,
                on_policy_gap)
  };

  const RunConfig& config_;
  std::unique_ptr<Collectives> ranks_;
  Weights weights_;
  Gradients gradients_;
  Optimizer optimizer_;
  std::int64_t version_, last_step_, skipped_in_a_row_ = 0, trainable_tokens_ = 0;
  bool has_all_batches_ = false;
  std::deque<Group> pending_;
  Sums sums_;
};

}  // namespace troupe
