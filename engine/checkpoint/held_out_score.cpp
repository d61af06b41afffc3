#include <algorithm>
#include <cmath>

#include <troupe/engine/checkpoint/held_out_score.hpp>
#include <troupe/engine/config/derived.hpp>

namespace troupe {

HeldOutScore::HeldOutScore(std::span<const Group> groups, const RunConfig::Validation& settings) {
  for (const Group& group : groups) add(group, settings);
}

void HeldOutScore::add(const Group& group, const RunConfig::Validation& settings) {
  samples_each_ = std::ssize(group.samples);
  ++prompts_;
  const auto figure_of = [&](const Trajectory& one) {
    if (settings.pass_figure.empty()) return one.reward;
    const auto figure = std::ranges::find(one.details, settings.pass_figure, &Figure::name);
    return figure != one.details.end() ? figure->value : NAN;
  };
  const auto passes = [&](double figure) { return figure >= settings.pass_reward; };
  if (!std::ranges::all_of(group.samples, [](double figure) { return std::isnan(figure); }, figure_of)) {
    passed_.push_back(std::ranges::count_if(group.samples, passes, figure_of));
  }
  for (const Trajectory& sample : group.samples) {
    if (std::isnan(sample.reward)) continue;
    rewards_ += sample.reward;
    ++scored_;
  }
}

double HeldOutScore::reward_mean() const { return rewards_ / static_cast<double>(scored_); }

double HeldOutScore::pass_at(std::int64_t k) const {
  double sum = 0;
  for (const std::int64_t passed : passed_) {
    double all_fail = 1;
    for (std::int64_t i = 0; i < k && all_fail > 0; ++i) {
      all_fail *= static_cast<double>(samples_each_ - passed - i) / static_cast<double>(samples_each_ - i);
    }
    sum += 1 - all_fail;
  }
  return sum / static_cast<double>(judged_prompts());
}

double teacher_kl(std::span<const Group> groups) {
  double sum = 0, count = 0;
  for (const Group& group : groups) {
    for (const Trajectory& sample : group.samples) {
      for (std::size_t i = 0; i < sample.teacher_logprobs.size(); ++i) {
        if (sample.loss_mask[i] == 0) continue;
        sum += sample.logprobs[i] - sample.teacher_logprobs[i];
        ++count;
      }
    }
  }
  return count > 0 ? sum / count : NAN;
}

void BestVersion::consider(std::int64_t version, double mean_reward) {
  if (version > 0 && !std::isnan(mean_reward) && (step < 0 || mean_reward > reward)) *this = {version, mean_reward};
}

bool is_ranked_by_teacher(const RunConfig& config, bool has_reward, std::span<const Group> groups) {
  return config.algorithm.advantage == "none" && !is_supervised_learning(config) &&
         (!has_reward || !std::isnan(teacher_kl(groups)));
}

}  // namespace troupe
