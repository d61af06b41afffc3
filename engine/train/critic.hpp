#pragma once

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/train/learner.hpp>
#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/engine/trajectory/step_report.hpp>

namespace troupe {

/// PPO's value model on one trainer rank, in the layout of the policy. It goes over a step's micro-batches before the
/// policy does.
///
/// Its first pass over a micro-batch gives the values, and with them the advantages and the returns of those samples,
/// so that the same pass can go backward. The update after its last pass is made together with the policy's.
class Critic {
 public:
  /// Returns what a KL term takes from the reward at each trained token, or nothing.
  using Penalties = std::function<std::vector<float>(const MicroBatch&)>;

  /// All references must outlive it.
  Critic(const ModelSpec& spec, const RunConfig& config, const RankGroups& groups, std::int64_t updates,
         at::Device device);

  Learner& learner() { return learner_; }

  void begin_step() { epochs_left_ = config_.critic.epochs; }
  bool has_work() const { return epochs_left_ > 0; }
  /// Runs one micro-batch, or after the last waits for the other ranks. It then sets the micro-batches' advantages.
  void work(std::deque<MicroBatch>& batches, const Penalties& penalties, const LayerHook& between_layers);
  /// Whether its gradients have been finite in this step.
  bool is_sound() const { return is_sound_; }
  /// Makes its last update, unless the step is skipped, and adds its figures to the report.
  void finish_step(StepReport& report);

 private:
  struct Moments {
    void add(std::span<const float> values);
    void add(const Moments& other);
    double mean() const { return sum / count; }
    /// Returns the sample variance.
    double variance() const;

    double count = 0, sum = 0, squares = 0;

    TROUPE_WIRE(count, sum, squares)
  };
  /// These are the sums of one pass over the step.
  struct Sums {
    void add(const Sums& other);
    double norm() const { return std::sqrt(squares) / returns.count; }

    Moments advantages, returns;
    double loss = 0, clipped = 0, squares = 0;

    TROUPE_WIRE(advantages, returns, loss, clipped, squares)
  };
  /// What the first pass leaves of a micro-batch, per trained token.
  struct Targets {
    std::vector<float> values, returns;
  };

  Targets targets_of(MicroBatch& batch, std::vector<float> values, std::vector<float> rewards);
  /// Returns the gradient of the summed loss, and counts that loss.
  std::vector<float> slopes_of(std::span<const float> values, const Targets& targets, Sums& sums) const;
  void end_epoch(std::deque<MicroBatch>& batches);

  const RunConfig& config_;
  const RankGroups& groups_;
  Learner learner_;
  std::int64_t epochs_left_ = 0;
  std::size_t next_ = 0;
  std::vector<Targets> targets_;
  /// It stands for all later tokens of a tree, as a reward at the last token of the piece before them.
  double from_later_piece_ = 0;
  Sums sums_, first_, last_;
  bool is_sound_ = true;
};

}  // namespace troupe
