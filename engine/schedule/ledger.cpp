#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/train/advantages.hpp>
#include <troupe/io/arithmetic.hpp>

namespace troupe {
namespace {

constexpr int max_tries = 3;

std::string describe(const Task& task) {
  return fmt::format("{} row {} of step {}", task.held_out ? "held-out" : "training", task.row, task.step);
}

/// So many workers in a row, which may wrap around.
struct Lane {
  std::int64_t start, width;
};

/// A deterministic step holds its workers at one version until its longest sample ends. So the versions that are
/// sampled at the same time get different workers, in rotation.
Lane lane_of(const Task& task, const RunConfig& config, std::int64_t workers) {
  const std::int64_t every = config.sync.every_steps, lanes = config.sync.max_staleness.value_or(0) / every;
  if (!config.run.deterministic || lanes < 2) return {0, workers};
  const std::int64_t width = divide_up(workers, lanes);
  return {task.min_version / every * width % workers, width};
}

Filtered summary_of(const Group& group) {
  Filtered filtered{group.task.epoch, group.task.row};
  for (const Trajectory& sample : group.samples) {
    if (filtered.samples == 0) filtered.reward = sample.reward;
    if (!std::isnan(sample.reward)) ++filtered.samples;
  }
  return filtered;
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

Ledger::Ledger(const RunConfig& config, const Dataset& data, const Position& start,
               std::vector<std::int64_t> older_versions, OwnParts own)
    : config_(config),
      order_(data, config.data.shuffle, config.run.seed),
      algorithm_(config, std::move(own)),
      versions_(config, start.step, std::move(older_versions)),
      position_(start),
      cursor_(start,
              config.trainer.epochs ? *config.trainer.epochs * data.size() : std::numeric_limits<std::int64_t>::max()),
      last_step_(end_of_run(config, data.size(), start).step),
      admitted_(start.step),
      published_(start.step) {
  ensure(data.size() > 0, "there are prompts to train on");
}

void Ledger::add(std::int64_t place, Task task) {
  ++(task.held_out ? passes_ : steps_)[task.step].unscored;
  entries_[place].group.task = std::move(task);
  unassigned_.insert(place);
}

std::size_t Ledger::choose_worker(const Task& task, std::optional<std::size_t> avoid) const {
  // A pass holds its workers at one version, so it gets half of them, and training goes on with the others.
  const bool apart = !config_.cluster.colocate && !finished();
  const std::size_t first_for_passes = std::next(load_.begin(), task.held_out ? std::ssize(load_) / 2 : 0)->first;
  const std::int64_t workers = std::ssize(load_);
  const auto [start, width] = apart && !task.held_out ? lane_of(task, config_, workers) : Lane{0, workers};

  std::tuple best(true, true, true, std::numeric_limits<std::int64_t>::max(), std::size_t{0});
  std::int64_t from_start = (workers - start) % workers;
  for (const auto& [worker, load] : load_) {
    const bool suits = task.held_out ? worker >= first_for_passes : load.held_out == 0;
    best = std::min(best, std::tuple(worker == avoid, apart && !suits, from_start >= width, load.all, worker));
    if (++from_start == workers) from_start = 0;
  }
  return std::get<4>(best);
}

Ledger::Assignment Ledger::issue(std::int64_t place, double now, std::optional<std::size_t> avoid) {
  Entry& entry = entries_.at(place);
  entry.worker = choose_worker(entry.group.task, avoid);
  Load& load = load_.at(entry.worker);
  ++load.all;
  if (entry.group.task.held_out) ++load.held_out;
  entry.state = State::sampling;
  entry.issued = now;
  entry.group.task.id = next_id_++;
  place_of_id_[entry.group.task.id] = place;
  return {entry.worker, entry.group.task};
}

void Ledger::recall(const Entry& entry) {
  place_of_id_.erase(entry.group.task.id);
  Load& load = load_.at(entry.worker);
  --load.all;
  if (entry.group.task.held_out) --load.held_out;
}

void Ledger::add_next_prompt(std::int64_t step) {
  const std::int64_t place = cursor_.take();
  // A longer run would have admitted this step. Replacements must be the same prompts in both, if it is to be extended.
  if (step > last_step_) return;
  const auto [epoch, prompt] = order_.at(place);
  add(place, {.step = step,
              .epoch = epoch,
              .row = prompt.row,
              .min_version = versions_.for_step(step),
              .exact = config_.run.deterministic,
              .samples = config_.algorithm.group_size,
              .temperature = config_.rollout.temperature,
              .prompt = prompt.ids,
              .answer = prompt.answer,
              .source = prompt.source,
              .fields = prompt.fields});
}

void Ledger::admit_steps() {
  const bool looks_past_end = algorithm_.dynamic_sampling && config_.run.deterministic && !finished();
  while ((admitted_ < last_step_ || looks_past_end) && !cursor_.empty() &&
         versions_.for_step(admitted_ + 1) <= published_) {
    ++admitted_;
    for (std::int64_t i = 0; i < config_.trainer.prompts_per_step && !cursor_.empty(); ++i) add_next_prompt(admitted_);
  }
}

void Ledger::replace_filtered() {
  const bool in_order = config_.run.deterministic;
  for (auto& [step, tally] : steps_) {
    // Which prompt replaces which must then not depend on timing, so they are drawn a step and a round at a time.
    if (in_order && tally.unscored > 0) return;
    std::ranges::sort(tally.to_replace, std::greater());
    for (; !tally.to_replace.empty(); tally.to_replace.pop_back()) {
      const std::int64_t place = tally.to_replace.back();
      if (cursor_.empty()) {
        tally.scored.push_back(place);
        continue;
      }
      if (std::ssize(tally.filtered) >= algorithm_.max_filtered) break;
      tally.filtered[place] = summary_of(entries_.extract(place).mapped().group);
      add_next_prompt(step);
    }
    // Colocated trainers wait for the later steps too, and no admission comes between.
    if (in_order && !(config_.cluster.colocate && tally.is_complete())) return;
  }
}

std::vector<Ledger::Assignment> Ledger::admit(double now) {
  admit_steps();
  if (algorithm_.dynamic_sampling) replace_filtered();
  std::vector<Assignment> assignments;
  if (load_.empty()) return assignments;
  for (const std::int64_t place : std::exchange(unassigned_, {})) assignments.push_back(issue(place, now));
  return assignments;
}

void Ledger::admit_held_out(const Dataset& held_out, std::int64_t version) {
  for (const Prompt& prompt : held_out.prompts()) {
    // Epoch -1 gives them random numbers of their own, the same at every version.
    add(next_held_out_--, {.held_out = true,
                           .step = version,
                           .epoch = -1,
                           .row = prompt.row,
                           .min_version = version,
                           .exact = true,
                           .samples = config_.validation.samples,
                           .temperature = config_.validation.temperature,
                           .prompt = prompt.ids,
                           .answer = prompt.answer,
                           .source = prompt.source,
                           .fields = prompt.fields});
  }
}

void Ledger::scored(Group group) {
  const auto found = place_of_id_.find(group.task.id);
  if (found == place_of_id_.end()) return;
  const std::int64_t place = found->second;
  const Task& task = group.task;
  for (const Trajectory& sample : group.samples) {
    ensure(sample.versions.front() >= task.min_version, "no token is staler than the bound");
    ensure(!task.exact || sample.versions.back() == task.min_version, "one version has sampled the group");
  }
  Tally& tally = (task.held_out ? passes_ : steps_).at(task.step);
  --tally.unscored;
  apply_rules(algorithm_, group);
  const bool filtered = algorithm_.dynamic_sampling && !task.held_out && has_equal_rewards(group);
  (filtered ? tally.to_replace : tally.scored).push_back(place);
  Entry& entry = entries_.at(place);
  recall(entry);
  entry.group = std::move(group);
  entry.state = State::scored;
}

void Ledger::remove_worker(std::size_t worker) {
  if (!load_.contains(worker)) return;
  for (auto& [place, entry] : entries_) {
    if (entry.state != State::sampling || entry.worker != worker) continue;
    recall(entry);
    entry.state = State::unassigned;
    unassigned_.insert(place);
  }
  load_.erase(worker);
}

std::optional<Batch> Ledger::next_batch() {
  const auto step = steps_.find(position_.step + 1);
  if (step == steps_.end() || step->second.scored.empty()) return std::nullopt;
  Tally& tally = step->second;
  if (config_.cluster.colocate && !(place_of_id_.empty() && unassigned_.empty())) return std::nullopt;
  if ((config_.run.deterministic || algorithm_.needs_whole_step()) && !tally.is_complete()) return std::nullopt;
  std::ranges::sort(tally.scored);
  std::vector<Group*> groups;
  for (const std::int64_t place : std::exchange(tally.scored, {})) {
    Entry& entry = entries_.at(place);
    entry.state = State::training;
    tally.training.push_back(place);
    groups.push_back(&entry.group);
  }
  set_advantages(algorithm_, groups);
  Batch batch{.step = step->first, .last = tally.is_complete()};
  for (const Group* group : groups) batch.groups.push_back(*group);
  return batch;
}

std::vector<Filtered> Ledger::filtered() const {
  const auto all = std::views::values(steps_.at(position_.step + 1).filtered);
  return {all.begin(), all.end()};
}

std::vector<Group> Ledger::finish_step(bool published, double now) {
  Tally tally = std::move(steps_.at(++position_.step));
  steps_.erase(position_.step);
  ensure(tally.is_complete() && tally.scored.empty(), "a step ends after all its groups");
  if (published) published_ = position_.step;
  step_started_ = now;
  std::ranges::sort(tally.training);
  std::vector<Group> groups;
  for (const std::int64_t place : tally.training) {
    groups.push_back(std::move(entries_.extract(place).mapped().group));
    cursor_.finish(place);
  }
  for (const auto& [place, summary] : tally.filtered) cursor_.finish(place);
  position_.prompts += std::ssize(groups) + std::ssize(tally.filtered);
  position_.filtered += std::ssize(tally.filtered);
  position_.owed = cursor_.overtaken();
  return groups;
}

bool Ledger::awaits_held_out() const { return !passes_.empty(); }

std::vector<std::int64_t> Ledger::held_out_versions() const {
  const auto versions = std::views::keys(passes_);
  return {versions.begin(), versions.end()};
}

std::optional<std::vector<Group>> Ledger::finish_held_out() {
  if (passes_.empty() || passes_.begin()->second.unscored > 0) return std::nullopt;
  std::vector<std::int64_t> places = std::move(passes_.extract(passes_.begin()).mapped().scored);
  std::ranges::sort(places, std::greater());
  std::vector<Group> groups;
  groups.reserve(places.size());
  for (const std::int64_t place : places) groups.push_back(std::move(entries_.extract(place).mapped().group));
  return groups;
}

bool Ledger::is_awaited(const Task& task) const { return config_.cluster.colocate || task.step <= position_.step + 1; }

std::vector<Ledger::Reissue> Ledger::reissue_overdue(double now) {
  std::vector<Reissue> reissues;
  // Held-out prompts hold their workers at one version, so a step that waits behind them is not late.
  if (awaits_held_out()) step_started_ = now;
  for (auto& [place, entry] : entries_) {
    const Task& task = entry.group.task;
    if (place < 0 || !is_awaited(task) || entry.state != State::sampling ||
        now - std::max(entry.issued, step_started_) < config_.rollout.deadline_seconds) {
      continue;
    }
    if (++entry.misses == max_tries) {
      throw Error(
          "{} (rollout worker {}) missed its deadline {} times. If the run is only slow, raise "
          "rollout.deadline_seconds",
          describe(task), entry.worker, max_tries);
    }
    reissues.push_back(reissue(place, now));
  }
  return reissues;
}

std::vector<Ledger::Reissue> Ledger::reissue_awaited(double now) {
  std::vector<std::int64_t> places;
  for (auto& [place, entry] : entries_) {
    if (entry.state != State::sampling || !is_awaited(entry.group.task)) continue;
    if (++entry.misses == max_tries) return {};
    places.push_back(place);
  }
  std::vector<Reissue> reissues;
  reissues.reserve(places.size());
  for (const std::int64_t place : places) reissues.push_back(reissue(place, now));
  return reissues;
}

Ledger::Reissue Ledger::reissue(std::int64_t place, double now) {
  const Entry& entry = entries_.at(place);
  const std::size_t old_worker = entry.worker;
  const std::int64_t old_id = entry.group.task.id;
  recall(entry);
  return {old_worker, old_id, issue(place, now, old_worker)};
}

void Ledger::check_filtered() const {
  const auto step = steps_.find(position_.step + 1);
  if (step == steps_.end()) return;
  const Tally& tally = step->second;
  if (tally.to_replace.empty() || std::ssize(tally.filtered) < algorithm_.max_filtered) return;
  throw Error(
      "step {} has filtered out {} groups because their rewards were all equal (in the last, {}), and is not full yet. "
      "Check the reward and the data, raise algorithm.max_filtered, or turn algorithm.dynamic_sampling off",
      step->first, tally.filtered.size(), tally.filtered.rbegin()->second.reward);
}

std::string Ledger::waiting_for() const {
  for (const auto& [place, entry] : entries_) {
    const Task& task = entry.group.task;
    if (entry.state > State::sampling || !is_awaited(task)) continue;
    if (entry.state == State::unassigned) return "a rollout worker for " + describe(task);
    return fmt::format("the samples or rewards of {} (rollout worker {})", describe(task), entry.worker);
  }
  return fmt::format("the trainer to finish step {}", position_.step + 1);
}

}  // namespace troupe
