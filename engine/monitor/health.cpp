#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include <troupe/engine/checkpoint/held_out_score.hpp>
#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/monitor/health.hpp>

namespace troupe {
namespace {

constexpr std::size_t window_steps = 5;
constexpr double most_samples = 0.5, most_groups = 0.75, collapsed_share = 0.1, clear_rise = 0.5;
// At 6% of the tokens, the clip already slows the quickstart down.
constexpr double many_clipped = 0.05, many_left_out = 0.1, many_unscored = 0.25;
// The first two bound the gap between log-probs of the same weights, far above the rounding of each type. The third
// bounds the mean gap for stale weights.
constexpr double max_float32_gap = 0.01, max_rounded_gap = 1, max_stale_gap = 0.5;

}  // namespace

std::vector<std::string> Health::step(const Json& metrics, bool is_last) {
  window_.push_back(metrics);
  if (window_.size() > window_steps) window_.pop_front();
  if (window_.size() < window_steps && !is_last) return {};
  if (!first_entropy_ && !std::isnan(mean("entropy"))) first_entropy_ = mean("entropy");
  if (!first_reward_) first_reward_ = mean("reward_mean");
  std::vector<std::string> warnings;
  // All of these are about sampling.
  if (is_supervised_learning(config_)) return warnings;
  int kind = 0;
  for (const std::string& warning :
       {cut_off(), unscored(), equal_rewards(), collapse(), disagreement(), drift(), clipping()}) {
    if (++kind; !warning.empty() && given_.insert(kind).second) {
      warnings.push_back(fmt::format("by step {}, {}", number_in(metrics, "step"), warning));
    }
  }
  return warnings;
}

std::vector<std::string> Health::held_out(std::span<const Group> groups) {
  std::vector<std::string> warnings;
  if (!has_reward_) return warnings;
  const HeldOutScore score(groups, config_.validation);
  if (!is_representative(score.scored(), score.samples()) && !std::exchange(has_seen_gaps_, true)) {
    warnings.push_back(fmt::format(
        "only {} of {} held-out samples have a reward, so this pass says little and cannot be the best. If the others "
        "timed out, raise reward.timeout_seconds or set reward.timeout_score",
        score.scored(), score.samples()));
  }
  const std::string& name = config_.validation.pass_figure;
  if (name.empty() || std::exchange(has_seen_held_out_, true) || score.judged_prompts() == score.prompts())
    return warnings;
  warnings.push_back(
      fmt::format("{} of {} held-out prompts have no sample with the figure \"{}\", so pass@k leaves them out. "
                  "validation.pass_figure must be a name that follows reward/ in validation.jsonl",
                  score.prompts() - score.judged_prompts(), score.prompts(), name));
  return warnings;
}

double Health::mean(const std::string& key) const {
  double sum = 0, count = 0;
  for (const Json& line : window_) {
    if (const double value = number_in(line, key); !std::isnan(value)) sum += value, ++count;
  }
  return count > 0 ? sum / count : NAN;
}

std::string Health::cut_off() const {
  // The built-in tasks score the first few tokens.
  const bool intended =
      !has_reward_ || config_.rollout.ignore_eos || !config_.rollout.lengths.empty() || !config_.data.task.empty();
  const double share = mean("cut_off_samples") / mean("samples");
  if (intended || !(share > most_samples)) return "";
  return fmt::format(
      "{:.0f}% of the samples are cut off at {} tokens, so the reward sees unfinished answers. Raise "
      "rollout.max_new_tokens, or ask for shorter answers",
      100 * share, config_.rollout.max_new_tokens);
}

std::string Health::unscored() const {
  const double share = mean("unscored_samples") / mean("samples");
  if (!(share > many_unscored) || Algorithm(config_).advantage == Algorithm::Advantage::none) return "";
  return fmt::format(
      "{:.0f}% of the samples have no score, and are not trained on. rollouts.jsonl shows their rows. If they timed "
      "out, raise reward.timeout_seconds or set reward.timeout_score",
      100 * share);
}

std::string Health::equal_rewards() const {
  if (!unscored().empty()) return "";
  const double share = equal_share(mean("equal_reward_groups"), mean("filtered_groups"), mean("groups"));
  if (!(share > most_groups) || !Algorithm(config_).compares_within_groups() || !std::isnan(mean("teacher_kl")))
    return "";
  if (const double first = first_reward_.value_or(NAN); mean("reward_mean") > first + clear_rise * std::abs(first)) {
    return fmt::format(
        "{:.0f}% of the groups have equal rewards, now that the mean has risen from {} to {}. These prompts have "
        "little more to teach: end the run, or go on with harder ones",
        100 * share, figure_text(first), figure_text(mean("reward_mean")));
  }
  return fmt::format(
      "{:.0f}% of the groups have equal rewards, and in those there is nothing to learn from. At a mean reward of {}, "
      "the prompts are too easy or too hard, or the reward is wrong: rollouts.jsonl shows what it saw. A larger "
      "algorithm.group_size helps too",
      100 * share, figure_text(mean("reward_mean")));
}

std::string Health::collapse() const {
  const double entropy = mean("entropy"), first = first_entropy_.value_or(0);
  if (!(entropy < collapsed_share * first)) return "";
  return fmt::format(
      "the entropy has collapsed from {:.2g} to {:.2g}, so the model has all but stopped exploring. Unless it has "
      "learnt the task, lower trainer.learning_rate, or raise algorithm.entropy_coef",
      first, entropy);
}

std::string Health::disagreement() const {
  const bool exact =
      config_.model.dtype == "float32" && config_.rollout.dtype == "float32" && config_.rollout.quantization == "none";
  double gap = mean("logprob_gap_max");
  // One step is enough for a fault, and the steps around it may have replayed the sampler's own products.
  if (exact) {
    for (const Json& line : window_) gap = std::fmax(gap, number_in(line, "logprob_gap_max"));
  }
  if (!(gap > (exact ? max_float32_gap : max_rounded_gap))) return "";
  return fmt::format("trainer and sampler disagree by {:.2g} on a log-prob under the same weights. {}", gap,
                     exact ? "In float32 that is a fault, and troupe doctor may find it"
                           : "Give the sampler more bits with rollout.dtype and rollout.quantization");
}

std::string Health::clipping() const {
  const double clipped = mean("clip_fraction"), left_out = mean("left_out_fraction");
  if (left_out > many_left_out) {
    return fmt::format(
        "algorithm.importance_mask leaves out {:.0f}% of the tokens. Widen it, or lower sync.max_staleness or "
        "trainer.learning_rate",
        100 * left_out);
  }
  if (!(clipped > many_clipped)) return "";
  return fmt::format("{:.0f}% of the tokens are clipped, which slows learning. {}", 100 * clipped,
                     config_.algorithm.decoupled == true ? "Lower sync.max_staleness or trainer.learning_rate"
                                                         : "Set algorithm.decoupled, or lower sync.max_staleness");
}

std::string Health::drift() const {
  const double gap = mean("logprob_gap_mean");
  if (!(gap > max_stale_gap && mean("staleness_max") > 0)) return "";
  return fmt::format(
      "trainer and sampler disagree by {:.2g} on the mean log-prob, since the weights move far while samples wait. "
      "Lower sync.max_staleness or trainer.learning_rate",
      gap);
}

}  // namespace troupe
