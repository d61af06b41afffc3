#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include <fmt/ranges.h>

#include <troupe/engine/train/advantages.hpp>
#include <troupe/engine/trajectory/tree.hpp>

namespace troupe {
namespace {

using Estimator = Algorithm::Advantage;

/// Sets the values of `members`, which are one group's scored samples.
void compare_within(Estimator estimator, std::span<const Return> returns, const std::vector<std::size_t>& members,
                    std::vector<double>& values) {
  const auto score = [&](std::size_t i) { return returns[i].score; };
  // Compared, not computed: the mean of equal numbers can miss them by a rounding, which the division would magnify.
  if (std::ranges::adjacent_find(members, std::not_equal_to(), score) == members.end()) return;
  const auto count = static_cast<double>(members.size());
  double sum = 0, squares = 0;
  for (const std::size_t i : members) sum += score(i);
  const double mean = sum / count;
  for (const std::size_t i : members) squares += (score(i) - mean) * (score(i) - mean);
  double divisor = 1;
  if (estimator == Estimator::group_std) divisor = std::sqrt(squares / (count - 1)) + 1e-6;
  if (estimator == Estimator::leave_one_out) divisor = (count - 1) / count;
  for (const std::size_t i : members) values[i] = (score(i) - mean) / divisor;
}

/// Gives the trained tokens a mean of 0 and a sample variance of 1.
void whiten(std::span<const Return> returns, Advantages& advantages) {
  std::vector<double>& values = advantages.values;
  const double surplus = advantages.per_surplus;
  const auto first = std::ranges::find_if(returns, [](const Return& one) { return one.tokens > 0; });
  // The values are measured from one of them, so that equal values come to exactly 0.
  const double origin = first == returns.end() ? 0 : values[first - returns.begin()];
  double count = 0, sum = 0, squares = 0;
  for (std::size_t i = 0; i < returns.size(); ++i) {
    const auto tokens = static_cast<double>(returns[i].tokens);
    const double value = values[i] -= origin;
    count += tokens;
    sum += tokens * value + surplus * returns[i].surplus;
    squares += tokens * value * value + surplus * (2 * value * returns[i].surplus + returns[i].surplus_squares);
  }
  const double mean = sum / std::max(1.0, count);
  const double scale = 1 / std::sqrt(std::max(0.0, squares - sum * mean) / std::max(1.0, count - 1) + 1e-8);
  for (std::size_t i = 0; i < returns.size(); ++i) values[i] = returns[i].tokens > 0 ? (values[i] - mean) * scale : 0;
  advantages.per_surplus *= scale;
}

void set_own_advantages(const AdvantageFunction& function, Group& group) {
  std::vector<double> scores, values;
  for (const Trajectory& sample : group.samples) {
    if (!std::isnan(sample.reward)) scores.push_back(sample.reward - sample.penalty);
  }
  try {
    if (!scores.empty()) values = function(scores);
  } catch (const std::exception& error) {
    throw Error("the advantage function has thrown for row {}: {}", group.task.row, error.what());
  }
  if (values.size() != scores.size() || !std::ranges::all_of(values, [](double one) { return std::isfinite(one); })) {
    throw Error("the advantage function gave [{}] for the rewards [{}]. It must give a finite number for each",
                fmt::join(values, ", "), fmt::join(scores, ", "));
  }
  auto next = values.begin();
  for (Trajectory& sample : group.samples) sample.advantage = std::isnan(sample.reward) ? 0 : *next++;
}

}  // namespace

Advantages estimate_advantages(Estimator estimator, std::span<const Return> returns) {
  Advantages advantages{std::vector<double>(returns.size()), estimator == Estimator::batch_std ? 1.0 : 0.0};
  if (estimator == Estimator::gae || estimator == Estimator::none) return advantages;
  std::map<std::pair<std::int64_t, std::int64_t>, std::vector<std::size_t>> groups;
  for (std::size_t i = 0; i < returns.size(); ++i) {
    if (std::isnan(returns[i].score)) continue;
    if (estimator == Estimator::batch_std) {
      advantages.values[i] = returns[i].score;
    } else {
      groups[{returns[i].epoch, returns[i].row}].push_back(i);
    }
  }
  for (const auto& [name, members] : groups) compare_within(estimator, returns, members, advantages.values);
  if (estimator == Estimator::batch_std || estimator == Estimator::group_mean_batch_std) whiten(returns, advantages);
  return advantages;
}

std::vector<float> estimate_gae(std::span<const float> rewards, std::span<const float> values, double gamma,
                                double lambda) {
  std::vector<float> advantages(values.size());
  double next_value = 0, advantage = 0;
  for (std::size_t i = values.size(); i-- > 0; next_value = values[i]) {
    advantage = rewards[i] + gamma * next_value - values[i] + gamma * lambda * advantage;
    advantages[i] = static_cast<float>(advantage);
  }
  return advantages;
}

void apply_rules(const Algorithm& algorithm, Group& group) {
  for (Trajectory& sample : group.samples) {
    if (!std::isfinite(sample.reward)) sample.reward = std::numeric_limits<double>::quiet_NaN();
    const std::int64_t length =
        algorithm.limits_sampled_tokens ? std::ranges::count(sample.loss_mask, 1) : std::ssize(after_opening(sample));
    // An agent that has failed gives its episode a NaN.
    const bool lacks_reward = std::isnan(sample.reward) && (algorithm.advantage != Estimator::none || sample.is_scored);
    if (lacks_reward || (algorithm.mask_cut_off && sample.stop == Stop::length)) {
      std::ranges::fill(sample.loss_mask, 0);
    }
    const std::int64_t over = length - (algorithm.max_tokens - algorithm.overlong_tokens);
    if (over <= 0 || algorithm.overlong_tokens == 0) continue;
    sample.penalty =
        algorithm.overlong_penalty * static_cast<double>(over) / static_cast<double>(algorithm.overlong_tokens);
  }
}

void set_advantages(const Algorithm& algorithm, std::span<Group* const> groups) {
  if (algorithm.own.advantage) {
    for (Group* group : groups) set_own_advantages(algorithm.own.advantage, *group);
    return;
  }
  std::vector<Return> returns;
  for (const Group* group : groups) {
    for (const Trajectory& sample : group->samples) returns.push_back(return_of(group->task, sample));
  }
  const std::vector<double> values = estimate_advantages(algorithm.advantage, returns).values;
  auto next = values.begin();
  for (Group* group : groups) {
    for (Trajectory& sample : group->samples) sample.advantage = *next++;
  }
}

bool has_equal_rewards(const Group& group) {
  const auto first = std::ranges::find_if(group.samples, [](const Trajectory& one) { return !std::isnan(one.reward); });
  return std::all_of(first, group.samples.end(),
                     [&](const Trajectory& one) { return std::isnan(one.reward) || one.reward == first->reward; });
}

bool has_signal(const Group& group) {
  return std::ranges::any_of(group.samples, [](const Trajectory& sample) {
    return sample.advantage != 0 || !sample.token_advantages.empty() || !sample.teacher_logprobs.empty();
  });
}

}  // namespace troupe
