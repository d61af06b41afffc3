#pragma once

#include <span>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

/// The figures of some held-out prompts.
class HeldOutScore {
 public:
  HeldOutScore() = default;
  HeldOutScore(std::span<const Group> groups, const RunConfig::Validation& settings);

  void add(const Group& group, const RunConfig::Validation& settings);

  std::int64_t prompts() const { return prompts_; }
  std::int64_t samples() const { return prompts_ * samples_each_; }
  /// Counts the samples that have a reward.
  std::int64_t scored() const { return scored_; }
  /// Counts the prompts of which any sample has the figure that decides whether it passes.
  std::int64_t judged_prompts() const { return std::ssize(passed_); }
  /// Returns the mean over the samples that have a reward, or NaN if none has.
  double reward_mean() const;
  /// Returns the chance that `k` of a prompt's samples, drawn without replacement, hold one that passes. It is the mean
  /// over the judged prompts, and NaN if there are none.
  double pass_at(std::int64_t k) const;

 private:
  double rewards_ = 0;
  std::int64_t prompts_ = 0, scored_ = 0, samples_each_ = 0;
  std::vector<std::int64_t> passed_;
};

/// Whether enough samples of a pass have a reward for its mean to be compared with another's. Those without one are
/// often the hard ones, such as programs that loop.
inline bool is_representative(std::int64_t scored, std::int64_t samples) { return 10 * scored >= 9 * samples; }

/// Returns the mean by which the samples' log-probs exceed a teacher's, which estimates the reverse KL divergence. It
/// is NaN if no token has a teacher.
double teacher_kl(std::span<const Group> groups);

/// Whether the KL divergence from the teacher, and not their reward, decides which of a run's passes is the best.
bool is_ranked_by_teacher(const RunConfig& config, bool has_reward, std::span<const Group> groups);

/// The trained version with the highest held-out reward so far, and of equal ones the first. In a run without a
/// reward, the negative of its loss or of its KL divergence from the teacher stands for that.
struct BestVersion {
  std::int64_t step = -1;
  double reward = 0;

  void consider(std::int64_t version, double mean_reward);
};

}  // namespace troupe
