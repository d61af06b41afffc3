#include "run.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <troupe/engine/checkpoint/held_out_score.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/io/hash.hpp>

namespace troupe::simulation {
namespace {

Dataset dataset_of(std::int64_t rows, const RunConfig& config) {
  std::vector<Prompt> all(rows);
  for (std::int64_t row = 0; row < rows; ++row) {
    all[row] = {row, {1}};
    if (is_supervised_learning(config))
      all[row].samples = {{.tokens = {static_cast<std::int32_t>(row)}, .loss_mask = {1}}};
  }
  return Dataset(std::move(all));
}

}  // namespace

Run::Run(const Scenario& own)
    : scenario(own),
      config(own.config),
      roles(config),
      train(dataset_of(own.rows, config)),
      held_out(dataset_of(own.held_out_rows, config)),
      world(own.seed),
      last_step_(end_of_run(config, own.rows, {}).step),
      workers_(places_of(config).size()) {}

std::int32_t Run::token(Weights weights, const Task& task, std::size_t sample, std::size_t position) {
  return static_cast<std::int32_t>(
      random_bits({static_cast<std::int64_t>(weights), task.epoch, task.row, static_cast<std::int64_t>(sample),
                   static_cast<std::int64_t>(position)}) >>
      33);
}

std::int32_t Run::call_token(Weights weights, std::int64_t seed, std::size_t position) {
  const auto drawn = random_bits({static_cast<std::int64_t>(weights), seed, static_cast<std::int64_t>(position)}) % 2;
  return static_cast<std::int32_t>(weights % 1'000'003 * 2 + drawn);
}

std::size_t Run::length(const Task& task, std::size_t sample) const {
  const auto draw = [&](std::int64_t which) {
    return random_uniform({config.run.seed, task.epoch, task.row, static_cast<std::int64_t>(sample), which});
  };
  const double normal = std::sqrt(-2 * std::log(1 - draw(0))) * std::cos(2 * std::numbers::pi * draw(1));
  const std::int64_t tokens = std::llround(scenario.median_tokens * std::exp(scenario.length_sigma * normal));
  return std::clamp<std::int64_t>(tokens, 1, config.rollout.max_new_tokens);
}

std::optional<PickReader> Run::pick_reader() const {
  if (roles.first(RoleKind::source) == nullptr) return std::nullopt;
  return PickReader{train, {}, 100, 100, 100, is_supervised_learning(config)};
}

StoredCheckpoint Run::rewind() {
  StoredCheckpoint start = checkpoint.value_or(StoredCheckpoint{{}, {*history_.begin()}});
  const std::int64_t step = start.state.position.step;
  require(std::ssize(steps_) >= step, "no checkpoint is ahead of the logs");
  steps_.resize(step);
  history_.erase(history_.upper_bound(step), history_.end());
  validated_.erase(validated_.upper_bound(checkpoint ? step : -1), validated_.end());
  return start;
}

void Run::made(std::int64_t version, Weights weights) {
  history_.emplace(version, weights);
  check(version, weights);
}

void Run::check(std::int64_t version, Weights weights) const {
  require(history_.contains(version) && history_.at(version) == weights, "a version has the weights of the trainers");
}

void Run::check_stages(const Group& group) const {
  for (const Trajectory& sample : group.samples) {
    const bool is_taught = roles.has_teacher() && group.task.temperature > 0;
    require(sample.teacher_logprobs.size() == (is_taught ? sample.tokens.size() : 0), "a teacher scores each token");
    require(std::ranges::count(sample.details, "reward_model", &Figure::name) ==
                (roles.find("reward_model") == nullptr ? 0 : 1),
            "a reward model scores once");
    require(roles.find("shaper") == nullptr || sample.token_advantages.at(0) == 1, "a group passes a stage once");
  }
}

void Run::check(const Group& group) const {
  check_stages(group);
  if (is_supervised_learning(config)) return;
  const Task& task = group.task;
  const std::int64_t newest = task.held_out ? task.step : task.step - 1;
  for (std::size_t i = 0; i < group.samples.size(); ++i) {
    const Trajectory& sample = group.samples[i];
    const auto [oldest, latest] = versions_of(task, sample);
    // An episode may go on with another sampler, which has other weights.
    const bool is_episode = !sample.turns.empty();
    require((is_episode || std::ranges::is_sorted(sample.versions)) && latest <= newest, "a sample's versions rise");
    require(newest - oldest <= (task.held_out ? 0 : config.sync.max_staleness), "no token is staler than the bound");
    const bool is_whole = config.run.deterministic || (!config.sync.partial_rollout && !is_episode);
    require(!is_whole || oldest == latest, "one version draws a sample");
    for (std::size_t at = 0; at < sample.tokens.size(); ++at) {
      const Weights weights = history_.at(sample.versions[at]);
      require(is_episode ? sample.loss_mask[at] == 0 || sample.tokens[at] / 2 == call_token(weights, 0, 0) / 2
                         : sample.tokens[at] == token(weights, task, i, at),
              "no token comes from a lost version");
    }
  }
}

bool Run::is_steady() const {
  const std::int64_t margin = config.sync.max_staleness.value_or(0) + 1;
  return std::ssize(steps_) >= margin && std::ssize(steps_) < last_step_ - margin;
}

void Run::account(double Result::* figure, double seconds) {
  if (is_steady()) result.*figure += seconds;
}

void Run::log(const StepRecord& record) {
  require(record.report.step == std::ssize(steps_) + 1, "each step is logged once");
  const bool steady = is_steady();
  account(&Result::steady_seconds, record.step_seconds);

  steps_.emplace_back();
  for (const Filtered& group : record.filtered) steps_.back().emplace_back(group.epoch, group.row);
  for (const Group& group : record.groups) {
    check(group);
    steps_.back().emplace_back(group.task.epoch, group.task.row);
    for (const Trajectory& sample : group.samples) result.steady_tokens += steady ? std::ssize(sample.tokens) : 0;
  }
}

void Run::log(const HeldOutRecord& record) {
  require(std::ssize(record.groups) == scenario.held_out_rows, "a pass has every held-out prompt");
  for (const Group& group : record.groups) check(group);
  require(validated_.insert(record.groups.front().task.step).second, "a version is validated once");
}

void Run::check_logs() {
  std::multiset<std::pair<std::int64_t, std::int64_t>> trained;
  for (const auto& step : steps_) trained.insert(step.begin(), step.end());
  const std::int64_t epochs = config.trainer.epochs.value_or(0);
  bool once = std::ssize(trained) == epochs * scenario.rows;
  for (std::int64_t i = 0; i < epochs * scenario.rows; ++i) {
    once = once && trained.count({i / scenario.rows, i % scenario.rows}) == 1;
  }
  if (roles.first(RoleKind::source) != nullptr) {
    // A pick's index is its epoch.
    once = std::ranges::adjacent_find(trained, {}, [](const auto& task) { return task.first; }) == trained.end();
  }
  require(once, "each prompt is trained or dropped exactly once per epoch");
  const std::int64_t last = std::ssize(steps_);
  require(last == last_step_ || config.algorithm.dynamic_sampling == true || roles.has_own_steps(), "steps are full");
  require(checkpoint && checkpoint->state.position.step == last, "the last step is saved");
  require(scenario.held_out_rows == 0 || validated_step() == last, "the last version is validated");
  for (std::int64_t version = 0; version < last && scenario.held_out_rows > 0 && !has_failed; ++version) {
    require(!is_validated(config, version) || validated_.contains(version), "no stop costs a version its score");
  }
  require(roles.first(RoleKind::listener) == nullptr || last_heard == last || result.lost_others > 0 ||
              result.jobs > 1 || has_failed,
          "a job ends after its listeners have heard of it");
  result.weights = history_.at(last);
}

std::size_t Run::max_prompts_in_flight() const {
  return (config.sync.max_staleness.value_or(0) + 1) * config.trainer.prompts_per_step + 2 * scenario.held_out_rows;
}

std::size_t Run::max_pending() const {
  return 200 + (scenario.episodes_at_once > 0 ? 16 : 4) * max_prompts_in_flight() + 20 * workers_;
}

}  // namespace troupe::simulation
