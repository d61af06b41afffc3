#pragma once

#include <deque>
#include <limits>
#include <vector>

#include <troupe/engine/train/critic.hpp>
#include <troupe/engine/train/kl_penalties.hpp>
#include <troupe/engine/train/objective.hpp>
#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/engine/trajectory/position.hpp>
#include <troupe/engine/trajectory/step_report.hpp>
#include <troupe/models/recordings.hpp>
#include <troupe/models/route_counts.hpp>

namespace troupe {

/// One rank's share of the policy, and of any reference model and critic. A step adds batches as they arrive, runs
/// their micro-batches, and finishes. Gradients are summed, over the ranks too, and divided by the step's counts only
/// at the end, when those are known.
class Trainer {
 public:
  struct Start {
    std::int64_t step = 0, updates = 0, last_step = 0, critic_updates = 0;
  };

  /// The specs and `config` must outlive it. Its weights are undefined until targets() are filled. It refuses a GPU
  /// that cannot do what kernels.use_tma asks. Between steps, its device has finished with the weights.
  Trainer(const ModelSpec& spec, const RunConfig& config, Start start, RankGroups groups = {},
          at::Device device = at::kCPU, LossFunction own_loss = {}, const ModelSpec* critic = nullptr);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer() = default;

  /// Returns the weights as of the last whole step, offloaded or not.
  Weights& weights() { return policy_.model().stored(); }
  /// Returns all that the trainer starts from: the weights and the optimizer's moments, of the policy and of the other
  /// models.
  std::vector<Weights*> targets();

  /// Returns its share of the model that the run began with, under the names of that model's files. The shares do not
  /// overlap.
  TensorSources original(const std::string& dtype);

  /// The trainer is offloaded only with trainer.offload's parameters, and only between steps. A step needs it resident.
  bool is_offloaded() const { return policy_.model().is_offloaded(); }
  void onload();
  void offload();

  /// From now on it takes what it can of a forward pass from there, and frees each recording after its step.
  /// `recordings` must outlive it.
  void replay_from(Recordings& recordings) { recordings_ = &recordings; }

  /// Takes a batch from the balancer.
  void add(Batch batch);
  bool has_work() const {
    return !pending_.empty() || !packed_.empty() || penalties_ || (critic_ && critic_->has_work());
  }
  void run_micro_batch(const LayerHook& between_layers = {});
  /// Whether the step's last batch has come.
  bool has_all_batches() const { return has_all_batches_; }
  /// Waits for the other ranks, until this one has its share of the step's gradient. If that throws, the weights are
  /// intact, and no other rank gets to change its own.
  void reduce();
  /// Updates the weights after reduce(), unless no token was trainable or the gradient is not finite. Throws if the
  /// latter goes on. After a batch of held-out rows it only reports their loss.
  StepReport finish_step();

  /// Throws if the weights have overflowed, so that they never replace a checkpoint.
  void check_weights();

  /// Returns the number of finished steps.
  std::int64_t version() const { return version_; }
  std::int64_t updates() const { return policy_.updates(); }
  std::int64_t critic_updates() const { return critic_ ? critic_->learner().updates() : 0; }

 private:
  struct Sums {
    void add(const Sums& other);

    std::int64_t computed = 0, micro_batches = 0, prompt_tokens = 0, reused_tokens = 0, rows = 0, replayed_rows = 0;
    double loss = 0, entropy = 0, clipped = 0, left_out = 0, gap = 0, kl = 0, squares = 0, teacher_kl = 0, taught = 0;
    double seconds = 0, reduce_seconds = 0, peak_memory_mib = 0;
    double on_policy_gap = std::numeric_limits<double>::quiet_NaN();
    RouteCounts routes;

    TROUPE_WIRE(computed, micro_batches, prompt_tokens, reused_tokens, rows, replayed_rows, loss, entropy, clipped,
                left_out, gap, kl, squares, teacher_kl, taught, seconds, reduce_seconds, peak_memory_mib, on_policy_gap,
                routes)
  };

  /// Whether this step trains the policy. It is false while only the critic learns, and for held-out rows.
  bool trains_policy() const { return !is_held_out_ && version_ >= config_.critic.warmup_steps; }
  VocabularyHead head() const;
  at::Tensor reference_logprobs(const MicroBatch& batch, const LayerHook& between_layers);
  /// Returns each trained token's estimate of the KL divergence, at the sampler's log-probs.
  std::vector<float> sampled_kl(const MicroBatch& batch, const LayerHook& between_layers);
  /// Measures one micro-batch for a KL term in the reward, or after the last sets the advantages.
  void penalize(const LayerHook& between_layers);
  /// Where replicas meet in every pass, `pieces` is the most pieces of trees that any has among these micro-batches.
  void queue(std::deque<MicroBatch> batches, std::int64_t pieces);
  /// Gives each piece among the micro-batches that were queued first its `other_drift`.
  void measure_pieces(const LayerHook& between_layers);
  PassOptions policy_pass(const MicroBatch& batch, const LayerHook& between_layers);
  void run_critic(const LayerHook& between_layers);
  void run_policy(const LayerHook& between_layers);
  void count(const MicroBatch& batch, const Objective& objective, const TokenScores& scores);
  StepReport report_of(const Sums& sums) const;

  const RunConfig& config_;
  Algorithm algorithm_;
  Mesh mesh_;
  RankGroups groups_;
  at::Device device_;
  Learner policy_;
  /// The reference is set only for a KL term without adapters. With them, the policy without its adapters is the
  /// reference.
  std::unique_ptr<const ModelSpec> reference_spec_;
  std::unique_ptr<ShardedModel> reference_;
  std::unique_ptr<Critic> critic_;
  Recordings* recordings_ = nullptr;
  std::int64_t version_, last_step_, not_finite_in_a_row_ = 0;
  double divisor_ = 0;
  bool has_all_batches_ = false, is_held_out_ = false;
  /// A rank by itself packs as late as it can. Ranks in lockstep pack each batch as it comes.
  std::deque<Group> pending_;
  std::deque<MicroBatch> packed_;
  /// It exists until the advantages of the packed micro-batches are set.
  std::unique_ptr<KlPenalties> penalties_;
  Sums sums_;
};

}  // namespace troupe
