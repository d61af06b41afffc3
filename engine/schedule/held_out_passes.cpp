#include <algorithm>
#include <cmath>
#include <ranges>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/schedule/held_out_passes.hpp>
#include <troupe/engine/sources/picks.hpp>

namespace troupe {

bool HeldOutPasses::is_due(std::int64_t version) const { return has_prompts() && is_validated(config_, version); }

std::vector<Group> HeldOutPasses::begin(std::int64_t version) {
  std::vector<Group> groups;
  if (version <= past_.version || !has_prompts()) return groups;
  past_.version = version;
  for (Prompt& prompt : data_.prompts()) {
    // Epoch -1 gives them random numbers of their own, the same at every version.
    groups.push_back(group_of({.held_out = true,
                               .step = version,
                               .epoch = -1,
                               .min_version = version,
                               .exact = true,
                               .samples = config_.validation.samples,
                               .temperature = validation_temperature(config_),
                               .index = next_index_--},
                              std::move(prompt)));
  }
  passes_[version].size = groups.size();
  return groups;
}

void HeldOutPasses::add(Group group) {
  const std::int64_t version = group.task.step, row = group.task.row;
  for (Trajectory& sample : group.samples) {
    const auto [oldest, newest] = versions_of(group.task, sample);
    ensure(oldest == version && newest == version, "one version has sampled the group");
    if (!std::isfinite(sample.reward)) sample.reward = NAN;
  }
  passes_.at(version).groups.emplace(row, std::move(group));
}

std::optional<Batch> HeldOutPasses::next_batch() {
  if (passes_.empty()) return std::nullopt;
  auto& [version, pass] = *passes_.begin();
  if (pass.groups.size() < pass.size || std::exchange(pass.is_with_trainers, true)) return std::nullopt;
  const auto groups = std::views::values(pass.groups);
  return Batch{.step = version + 1, .groups = {groups.begin(), groups.end()}, .last = true, .held_out = true};
}

void HeldOutPasses::measured(const StepReport& report) {
  if (const auto pass = passes_.find(report.step); pass != passes_.end()) pass->second.loss = report.loss;
}

std::optional<HeldOutRecord> HeldOutPasses::finish() {
  if (passes_.empty()) return std::nullopt;
  auto& [version, pass] = *passes_.begin();
  if (pass.groups.size() < pass.size || (is_supervised_learning(config_) && !pass.loss)) return std::nullopt;
  HeldOutRecord record{.loss = pass.loss.value_or(NAN)};
  for (auto& [row, group] : pass.groups) record.groups.push_back(std::move(group));
  // Only a version that has a checkpoint can be the best.
  if (std::ranges::count(past_.unsaved, version) == 0) {
    if (pass.loss || is_ranked_by_teacher(config_, has_reward_, record.groups)) {
      past_.best.consider(version, -pass.loss.value_or(teacher_kl(record.groups)));
    } else if (const HeldOutScore score(record.groups, {}); is_representative(score.scored(), score.samples())) {
      past_.best.consider(version, score.reward_mean());
    }
  }
  passes_.erase(passes_.begin());
  return record;
}

std::vector<std::int64_t> HeldOutPasses::versions() const {
  const auto all = std::views::keys(passes_);
  return {all.begin(), all.end()};
}

}  // namespace troupe
