#include <algorithm>
#include <cmath>
#include <span>

#include <fmt/ranges.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/report/learning.hpp>

namespace troupe {
namespace {

constexpr std::size_t min_steps = 12;
// Neighbouring steps are not independent, so a change has to be this many standard errors.
constexpr double clear = 3;

/// The mean of some steps, and the square of its standard error. Both are NaN without a step.
struct Level {
  explicit Level(std::span<const Curve::value_type> points) {
    const auto count = static_cast<double>(points.size());
    for (const auto& [step, value] : points) mean += value;
    mean /= count;
    for (const auto& [step, value] : points) variance += (value - mean) * (value - mean);
    variance /= count * std::max(1.0, count - 1);
  }

  bool is_above(const Level& other) const { return mean - other.mean > clear * std::sqrt(variance + other.variance); }

  double mean = 0, variance = 0;
};

std::size_t quarter_of(const Curve& curve) { return (curve.size() + 3) / 4; }
Level early(const Curve& curve) { return Level(std::span(curve).first(quarter_of(curve))); }
Level late(const Curve& curve) { return Level(std::span(curve).last(quarter_of(curve))); }

/// The figure that the run is to improve.
struct Goal {
  const char *key, *held_out_key, *name;
  bool should_rise;

  bool is_better(const Level& a, const Level& b) const { return should_rise ? a.is_above(b) : b.is_above(a); }
};

Goal goal_of(const RunConfig& config) {
  if (is_supervised_learning(config)) return {"loss", "validation_loss", "loss", false};
  if (config.algorithm.name == "distill") return {"teacher_kl", "validation_teacher_kl", "KL to the teacher", false};
  return {"reward_mean", "validation", "reward", true};
}

std::string change(double from, double to) { return fmt::format("from {:.3g} to {:.3g}", from, to); }

/// Returns the likeliest reason why the rewards do not rise.
std::string obstacle(const History& run) {
  const auto now = [&](const char* key) { return late(run.curve(key)).mean; };
  const double entropy = now("entropy"), first_entropy = early(run.curve("entropy")).mean;
  // If even the samples that finish never score differently, longer ones are unlikely to help.
  const bool is_flat = now("equal_rewards") > 0.99 && now("cut_off") < 0.9 && !has_critic(run.config);
  if (const double share = now("cut_off"); share > 0.5 && !is_flat && run.config.data.task.empty()) {
    return fmt::format("{:.0f}% of the samples are cut off, perhaps before their answer. Raise rollout.max_new_tokens.",
                       100 * share);
  }
  if (entropy < 0.1 * first_entropy) {
    return "The entropy has collapsed, so the model tries nothing new. Lower trainer.learning_rate, or set "
           "algorithm.entropy_coef.";
  }
  if (const double share = now("equal_rewards"); share > 0.75 && !has_critic(run.config)) {
    return fmt::format(
        "{:.0f}% of the groups have equal rewards, and teach nothing. The prompts are too easy or too hard, or the "
        "reward does not tell answers apart. Read the samples below, and try the reward with troupe check.",
        100 * share);
  }
  if (entropy > 2 * first_entropy)
    return "The entropy has more than doubled, as when a model falls apart. Lower trainer.learning_rate.";
  if (now("clip_fraction") > 0.05 || now("logprob_gap_mean") > 0.5) {
    return "The samples are far from the weights that train on them. Lower sync.max_staleness or "
           "trainer.learning_rate.";
  }
  if (now("explained_variance") < 0.1)
    return "The critic does not predict the rewards. Raise critic.warmup_steps or critic.learning_rate.";
  return {};
}

/// A sum can rise although the part that matters falls.
std::string falling_parts(const History& run) {
  std::vector<std::string> parts;
  for (const std::string& key : run.reward_figures()) {
    if (const Curve& curve = run.curve(key); curve.size() >= min_steps && early(curve).is_above(late(curve)))
      parts.push_back(fmt::format("{} has fallen {}", key, change(early(curve).mean, late(curve).mean)));
  }
  if (parts.empty()) return {};
  return fmt::format(" Meanwhile {}. Check that the reward pays for what you want.", fmt::join(parts, ", and "));
}

}  // namespace

std::string learning_advice_for(const History& run) {
  const Goal goal = goal_of(run.config);
  const Curve& curve = run.curve(goal.key);
  if (curve.size() < min_steps) return {};
  const Level first = early(curve), last = late(curve);
  for (std::size_t start = quarter_of(curve); start + quarter_of(curve) < curve.size(); start += quarter_of(curve)) {
    const Level middle{std::span(curve).subspan(start, quarter_of(curve))};
    if (!goal.is_better(middle, first) || !goal.is_better(middle, last)) continue;
    return fmt::format("The run learned and then got worse: the {} has gone {} since about step {}. {}", goal.name,
                       change(middle.mean, last.mean), curve[start + quarter_of(curve) / 2].first,
                       "Go on from an earlier checkpoint with a lower trainer.learning_rate.");
  }
  const std::string course = fmt::format("between its first quarter and its last, the {} has gone {}", goal.name,
                                         change(first.mean, last.mean));
  if (!goal.is_better(last, first)) {
    const bool is_worse = goal.is_better(first, last);
    std::string cause = goal.should_rise ? obstacle(run) : "";
    if (cause.empty()) {
      cause = is_worse ? "Lower trainer.learning_rate."
                       : "Train for longer, or raise trainer.prompts_per_step or trainer.learning_rate.";
    }
    return fmt::format("The run {}: {}. {}", is_worse ? "gets worse" : "shows no clear learning", course, cause);
  }
  std::string text = fmt::format("The run learns: {}.", course);
  if (const Curve& held_out = run.curve(goal.held_out_key); held_out.size() > 1) {
    const double from = held_out.front().second, to = held_out.back().second;
    if (goal.should_rise ? to <= from : to >= from) {
      text += fmt::format(" On the held-out prompts it has gone {}, so the model may only be fitting its data.",
                          change(from, to));
    }
  }
  return text + falling_parts(run);
}

}  // namespace troupe
