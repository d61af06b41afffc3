#include <algorithm>
#include <limits>
#include <ranges>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/train/advantages.hpp>
#include <troupe/io/arithmetic.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {
namespace {

Filtered summary_of(const Group& group) {
  const Task& task = group.task;
  Filtered summary{
      task.epoch, task.row, task.index, {}, group.dropped.empty() ? std::string(equal_rewards_reason) : group.dropped};
  for (const Trajectory& sample : group.samples) summary.rewards.push_back(sample.reward);
  return summary;
}

/// Returns a copy without the texts, and of each sample's versions with only the oldest. That is under half the bytes.
Group for_trainers(const Group& group) {
  Group copy{group.task};
  copy.task.fields = copy.task.messages = {};
  copy.samples.reserve(group.samples.size());
  for (const Trajectory& sample : group.samples) {
    copy.samples.push_back({.tokens = sample.tokens,
                            .logprobs = sample.logprobs,
                            .versions = {versions_of(group.task, sample).min},
                            .loss_mask = sample.loss_mask,
                            .stop = sample.stop,
                            .reward = sample.reward,
                            .advantage = sample.advantage,
                            .penalty = sample.penalty,
                            .branches = sample.branches,
                            .token_advantages = sample.token_advantages,
                            .teacher_logprobs = sample.teacher_logprobs,
                            .teacher_weight = sample.teacher_weight,
                            .routes = sample.routes,
                            .prompt_routes = sample.prompt_routes});
  }
  return copy;
}

}  // namespace

Position end_of_run(const RunConfig& config, std::int64_t dataset_size, const Position& start) {
  const std::int64_t per_step = config.trainer.prompts_per_step;
  if (const auto epochs = config.trainer.epochs) {
    const std::int64_t owed = std::max<std::int64_t>(0, *epochs * dataset_size - start.prompts);
    return {start.step + divide_up(owed, per_step), start.prompts + owed};
  }
  const std::int64_t steps = std::max(start.step, config.trainer.steps.value_or(0));
  return {steps, start.prompts + (steps - start.step) * per_step};
}

Ledger::Ledger(const RunConfig& config, std::int64_t dataset_size, const Position& start,
               std::vector<std::int64_t> older_versions, OwnParts own)
    : config_(config),
      algorithm_(config, std::move(own)),
      versions_(config, start.step, std::move(older_versions)),
      position_(start),
      cursor_(start,
              config.trainer.epochs ? *config.trainer.epochs * dataset_size : std::numeric_limits<std::int64_t>::max()),
      looks_past_end_(config.run.deterministic && (algorithm_.dynamic_sampling || RoleTable(config).has_own_steps())),
      last_step_(end_of_run(config, dataset_size, start).step),
      admitted_(start.step),
      published_(start.step) {}

std::size_t Ledger::size() const {
  std::size_t tasks = 0;
  for (const auto& [step, tally] : steps_)
    tasks += tally.unscored + tally.scored.size() + tally.training.size() + tally.to_replace.size();
  return tasks;
}

void Ledger::admit_next(std::int64_t step, std::vector<Task>& tasks) {
  const std::int64_t index = cursor_.take();
  if (step > last_step_) return;
  ++steps_[step].unscored;
  tasks.push_back({.step = step,
                   .min_version = versions_.for_step(step),
                   .exact = config_.run.deterministic,
                   .samples = config_.algorithm.group_size,
                   .temperature = is_supervised_learning(config_) ? 1 : config_.rollout.temperature,
                   .index = index});
}

void Ledger::replace_dropped(std::vector<Task>& tasks) {
  const bool in_order = config_.run.deterministic;
  for (auto& [step, tally] : steps_) {
    // Which task replaces which must then not depend on timing, so they are drawn a step and a round at a time.
    if (in_order && tally.unscored > 0) return;
    while (!tally.to_replace.empty() && (cursor_.empty() || std::ssize(tally.dropped) < algorithm_.max_filtered)) {
      auto node = tally.to_replace.extract(tally.to_replace.begin());
      // Once the data has run out, a group of equal rewards stays.
      if (cursor_.empty() && node.mapped().dropped.empty()) {
        tally.scored.insert(std::move(node));
        continue;
      }
      tally.dropped[node.key()] = summary_of(node.mapped());
      if (!cursor_.empty()) admit_next(step, tasks);
    }
    // Trainers that take turns with samplers wait for the later steps too, and no admission comes between.
    if (in_order && !(config_.cluster.colocate && !is_supervised_learning(config_) && tally.is_complete())) return;
  }
}

std::vector<Task> Ledger::admit() {
  std::vector<Task> tasks;
  while ((admitted_ < last_step_ || (looks_past_end_ && !finished())) && !cursor_.empty() &&
         versions_.for_step(admitted_ + 1) <= published_) {
    ++admitted_;
    for (std::int64_t i = 0; i < config_.trainer.prompts_per_step && !cursor_.empty(); ++i)
      admit_next(admitted_, tasks);
  }
  replace_dropped(tasks);
  return tasks;
}

void Ledger::scored(Group group) {
  const Task& task = group.task;
  for (const Trajectory& sample : group.samples) {
    const auto [oldest, newest] = versions_of(task, sample);
    ensure(oldest >= task.min_version, "no token is staler than the bound");
    ensure(!task.exact || newest == task.min_version, "one version has sampled the group");
  }
  Tally& tally = steps_.at(task.step);
  --tally.unscored;
  apply_rules(algorithm_, group);
  const bool is_dropped = !group.dropped.empty() || (algorithm_.dynamic_sampling && has_equal_rewards(group));
  const std::int64_t index = task.index;
  (is_dropped ? tally.to_replace : tally.scored).emplace(index, std::move(group));
}

std::optional<Batch> Ledger::next_batch() {
  const auto step = steps_.find(position_.step + 1);
  if (step == steps_.end() || step->second.is_closed) return std::nullopt;
  Tally& tally = step->second;
  const bool waits_for_all = config_.run.deterministic || algorithm_.needs_whole_step();
  if (!tally.is_complete() && (waits_for_all || tally.scored.empty())) return std::nullopt;

  std::vector<Group*> groups;
  groups.reserve(tally.scored.size());
  for (auto& [index, group] : tally.scored) groups.push_back(&group);
  set_advantages(algorithm_, groups);
  tally.is_closed = tally.is_complete();
  Batch batch{.step = step->first, .last = tally.is_closed};
  for (const Group* group : groups) batch.groups.push_back(for_trainers(*group));
  tally.training.merge(tally.scored);
  return batch;
}

Ledger::Step Ledger::finish_step(bool published) {
  Tally tally = std::move(steps_.at(++position_.step));
  steps_.erase(position_.step);
  ensure(tally.is_closed, "a step ends after all its groups");
  // Without a sampler there is no version to wait for.
  if (published || is_supervised_learning(config_)) published_ = position_.step;
  Step step;
  for (auto& [index, group] : tally.training) {
    step.trained.push_back(std::move(group));
    cursor_.finish(index);
  }
  for (auto& [index, summary] : tally.dropped) {
    step.dropped.push_back(std::move(summary));
    cursor_.finish(index);
  }
  position_.prompts += std::ssize(step.trained) + std::ssize(step.dropped);
  position_.filtered += std::ssize(step.dropped);
  position_.owed = cursor_.overtaken();
  return step;
}

void Ledger::check_dropped() const {
  const auto step = steps_.find(position_.step + 1);
  if (step == steps_.end()) return;
  const Tally& tally = step->second;
  if (tally.to_replace.empty() || std::ssize(tally.dropped) < algorithm_.max_filtered) return;
  const Filtered& last = tally.dropped.rbegin()->second;
  if (last.reason != equal_rewards_reason) {
    throw Error(
        "step {} has dropped {} groups (the last as {}), and is not full yet. Check the source and the stages, or "
        "raise algorithm.max_filtered",
        step->first, tally.dropped.size(), to_text(last.reason));
  }
  throw Error(
      "step {} has filtered out {} groups because their rewards were all equal (in the last, {}), and is not full yet. "
      "Check the reward and the data, raise algorithm.max_filtered, or turn algorithm.dynamic_sampling off",
      step->first, tally.dropped.size(), last.reward());
}

}  // namespace troupe
