#include <algorithm>
#include <map>
#include <set>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include <troupe/engine/schedule/ledger.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

Dataset prompts(std::int64_t count) {
  std::vector<Prompt> all(count);
  for (std::int64_t row = 0; row < count; ++row) all[row] = {row, {1}};
  return Dataset(std::move(all));
}

Ledger staffed(const RunConfig& config, const Dataset& data, const Position& start) {
  Ledger ledger(config, data, start);
  for (std::int64_t worker = 0; worker < config.rollout.workers; ++worker) ledger.add_worker(worker);
  return ledger;
}

/// In the order of the data.
std::vector<Ledger::Assignment> held_out(Ledger& ledger, const Dataset& data) {
  ledger.admit_held_out(data, ledger.position().step);
  auto assignments = ledger.admit(0);
  std::ranges::sort(assignments, {}, [](const auto& assignment) { return assignment.task.row; });
  return assignments;
}

Group answer(const Task& task) { return {task, {test::sample_of({1}, 0, task.min_version)}}; }

/// Answers requests in random order until the run ends or `steps` have passed. Returns the trained requests.
std::vector<Task> drive(Ledger& ledger, const RunConfig& config, std::mt19937& random, std::int64_t steps = 1000) {
  std::vector<Task> open, trained;
  std::int64_t published = ledger.position().step;
  while (!ledger.finished() && steps > 0) {
    for (const auto& [worker, task] : ledger.admit(0)) {
      REQUIRE(task.min_version <= published);
      REQUIRE(task.step - 1 - task.min_version <= config.sync.max_staleness);
      open.push_back(task);
    }
    if (const auto batch = ledger.next_batch(); batch && batch->last) {
      const bool publishes = batch->step % config.sync.every_steps == 0;
      if (publishes) published = batch->step;
      for (const Group& group : ledger.finish_step(publishes, 0)) trained.push_back(group.task);
      --steps;
      continue;
    }
    REQUIRE_FALSE(open.empty());
    std::swap(open[random() % open.size()], open.back());
    ledger.scored(answer(open.back()));
    open.pop_back();
  }
  if (ledger.finished()) CHECK(open.empty());
  return trained;
}

}  // namespace

TEST_CASE("each prompt is trained once per epoch, in any mode, order of arrival and number of resumes") {
  const std::int64_t size = GENERATE(10, 8, 3, 1);
  const Dataset data = prompts(size);
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    RunConfig config = test::tiny_run();
    config.trainer.steps.reset();
    config.trainer.epochs = 5;
    config.rollout.workers = 1 + seed % 3;
    config.sync.every_steps = 1 + seed % 4;
    config.sync.max_staleness = config.sync.every_steps - 1 + seed / 10;
    std::vector<Task> trained;
    for (Position position; !Ledger(config, data, position).finished();) {
      Ledger ledger = staffed(config, data, position);
      std::ranges::copy(drive(ledger, config, random, 1 + seed % 5), std::back_inserter(trained));
      position = ledger.position();
    }
    std::set<std::pair<std::int64_t, std::int64_t>> seen;
    for (std::int64_t i = 0; i < std::ssize(trained); ++i) {
      CHECK(std::pair(trained[i].step, trained[i].epoch) == std::pair(i / 4 + 1, i / size));
      seen.emplace(trained[i].epoch, trained[i].row);
    }
    CHECK(std::ssize(trained) == 5 * size);
    CHECK(seen.size() == trained.size());
  }
}

TEST_CASE("a resume at version 100 admits only what the bound allows") {
  RunConfig config = test::tiny_run();
  config.trainer.steps = 200;
  config = completed(config);
  const Dataset data = prompts(50);
  Ledger ledger = staffed(config, data, {100, 400});
  const auto admitted = ledger.admit(0);
  REQUIRE(admitted.size() == 12);
  CHECK(admitted.front().task.step == 101);
  CHECK(admitted.back().task.step == 103);
  CHECK(admitted.back().task.min_version == 100);
  CHECK(ledger.admit(0).empty());
  CHECK_THROWS(ledger.scored({admitted.back().task, {test::sample_of({1}, 0, 99)}}));
}

TEST_CASE("a rollout that never returns is named, cancelled at its deadline and issued again") {
  RunConfig config = test::tiny_run();
  config.rollout.workers = 2;
  config.rollout.deadline_seconds = 10;
  config = completed(config);
  const Dataset data = prompts(50);
  Ledger ledger = staffed(config, data, {});
  const auto admitted = ledger.admit(100);
  for (std::size_t i = 1; i < 4; ++i) ledger.scored(answer(admitted[i].task));
  const auto& [worker, lost] = admitted[0];
  CHECK_THAT(ledger.waiting_for(), ContainsSubstring(fmt::format("row {} of step 1", lost.row)));
  CHECK(ledger.reissue_overdue(109).empty());

  const auto again = ledger.reissue_overdue(110);
  REQUIRE(again.size() == 1);
  CHECK(std::pair(again[0].old_worker, again[0].old_id) == std::pair(worker, lost.id));
  CHECK(again[0].replacement.worker != worker);
  ledger.scored(answer(lost));
  CHECK_FALSE(ledger.next_batch().value_or(Batch{.last = true}).last);

  SECTION("its replacement completes the step") {
    ledger.scored(answer(again[0].replacement.task));
    CHECK(ledger.next_batch().value_or(Batch{}).last);
  }
  SECTION("the third miss ends the run") {
    CHECK(ledger.reissue_overdue(120).size() == 1);
    CHECK_THROWS_WITH(ledger.reissue_overdue(130), ContainsSubstring("3 times"));
  }
}

TEST_CASE("held-out prompts come back together, in order, once all are scored") {
  const RunConfig config = completed(test::tiny_run());
  const Dataset data = prompts(3);
  Ledger ledger = staffed(config, data, {});
  ledger.admit(0);
  const auto admitted = held_out(ledger, data);
  for (const int i : {2, 0, 1}) {
    CHECK_FALSE(ledger.finish_held_out());
    ledger.scored(answer(admitted[i].task));
  }
  const auto groups = ledger.finish_held_out().value_or(std::vector<Group>{});
  REQUIRE(groups.size() == 3);
  CHECK(groups[2].task.row == 2);
  CHECK_FALSE(ledger.awaits_held_out());
  CHECK_FALSE(ledger.next_batch());
}

TEST_CASE("a pass in mid-run leaves half of the workers to training, and the last takes all") {
  RunConfig config = completed(test::tiny_run());
  config.rollout.workers = 4;
  const Dataset data = prompts(40);
  Ledger ledger = staffed(config, data, {});
  ledger.admit_held_out(data, ledger.position().step);
  std::map<bool, std::set<std::size_t>> workers;
  for (const auto& [worker, task] : ledger.admit(0)) {
    workers[task.held_out].insert(worker);
    if (!task.held_out) ledger.scored(answer(task));
  }
  CHECK(workers[false] == std::set<std::size_t>{0, 1});
  CHECK(workers[true] == std::set<std::size_t>{2, 3});
  std::mt19937 random(0);
  drive(ledger, config, random);
  for (const auto& [worker, task] : held_out(ledger, data)) workers[true].insert(worker);
  CHECK(workers[true].size() == 4);
}

TEST_CASE("a held-out pass that overtakes an earlier one comes back after it") {
  const RunConfig config = completed(test::tiny_run());
  const Dataset data = prompts(1);
  Ledger ledger = staffed(config, data, {});
  ledger.admit_held_out(data, ledger.position().step);
  const auto first = ledger.admit(0);
  for (const auto& [worker, task] : std::span(first).subspan(1)) ledger.scored(answer(task));
  std::mt19937 random(0);
  drive(ledger, config, random);
  ledger.scored(answer(held_out(ledger, data).at(0).task));
  CHECK_FALSE(ledger.finish_held_out());
  ledger.scored(answer(first.at(0).task));
  for (const int step : {0, 6}) CHECK(ledger.finish_held_out().value_or(std::vector<Group>{}).at(0).task.step == step);
  CHECK_FALSE(ledger.awaits_held_out());
}

TEST_CASE("a worker that joins gets prompts, and what it owes when it leaves goes to the others") {
  const RunConfig config = completed(test::tiny_run());
  const Dataset data = prompts(100);
  Ledger ledger = staffed(config, data, {});
  ledger.add_worker(7);
  std::vector<Task> owed;
  for (const auto& [worker, task] : ledger.admit(0)) {
    if (worker == 7) owed.push_back(task);
  }
  REQUIRE(owed.size() == 6);
  ledger.scored(answer(owed[0]));
  ledger.remove_worker(7);
  const auto again = ledger.admit(0);
  CHECK(again.size() == 5);
  for (const auto& assignment : again) CHECK(assignment.worker == 0);
  // Its late answer counts for nothing.
  ledger.scored(answer(owed[1]));
  CHECK(ledger.next_batch().value_or(Batch()).groups.size() == 1);
}

TEST_CASE("a deterministic step is sampled by the oldest published version in the bound, across any resume") {
  RunConfig config = test::tiny_run();
  config.run.deterministic = true;
  const std::int64_t every = config.sync.every_steps = GENERATE(1, 2, 5);
  const std::int64_t staleness = every - 1 + GENERATE(0, 1, 4);
  config.sync.max_staleness = staleness;
  const Versions unbroken(config, 0, {});
  for (std::int64_t step = 1; step < 30; ++step) {
    std::int64_t expected = 0;
    while (step - 1 - expected > staleness) expected += every;
    REQUIRE(unbroken.for_step(step) == expected);
    const Versions resumed(config, step, unbroken.older_than(step));
    for (std::int64_t later = step + 1; later < 40; ++later)
      REQUIRE(resumed.for_step(later) == unbroken.for_step(later));
    // From a checkpoint of a run that was not deterministic.
    const std::int64_t fallback = Versions(config, step, {}).for_step(step + 1);
    REQUIRE(fallback == step);
  }
}

TEST_CASE("deterministic steps that overlap go to different workers, so none waits for the other's longest sample") {
  RunConfig config = test::tiny_run();
  config.run.deterministic = true;
  config.sync.max_staleness = 2;
  config.rollout.workers = 4;
  config.trainer.steps = 10;
  config = completed(config);
  const Dataset data = prompts(40);
  Ledger ledger = staffed(config, data, {});
  std::map<std::int64_t, std::set<std::size_t>> workers;
  while (!ledger.finished()) {
    for (const auto& [worker, task] : ledger.admit(0)) {
      workers[task.min_version].insert(worker);
      ledger.scored(answer(task));
    }
    REQUIRE(ledger.next_batch());
    ledger.finish_step(true, 0);
  }
  REQUIRE(workers.size() == 8);
  for (const auto& [version, used] : workers) {
    CHECK(used == (version % 2 == 0 ? std::set<std::size_t>{0, 1} : std::set<std::size_t>{2, 3}));
  }
}

TEST_CASE("colocated roles take turns: no batch while a sampler has work, and no work that it could not start") {
  const Dataset data = prompts(10);
  RunConfig config = test::tiny_run();
  config.cluster.colocate = true;
  config.sync.every_steps = GENERATE(1, 3);
  config.trainer.steps = 11;
  config = completed(config);
  Ledger ledger = staffed(config, data, {GENERATE(0, 4), 0});
  for (std::int64_t published = ledger.position().step; !ledger.finished();) {
    for (const auto& [worker, task] : ledger.admit(0)) {
      REQUIRE_FALSE(ledger.next_batch());
      REQUIRE((task.min_version <= published && task.step - 1 - published < config.sync.every_steps));
      ledger.scored(answer(task));
    }
    const Batch batch = ledger.next_batch().value_or(Batch{});
    REQUIRE(batch.last);
    if (batch.step % config.sync.every_steps == 0) published = batch.step;
    ledger.finish_step(published == batch.step, 0);
  }
}

TEST_CASE("with three of four groups filtered, steps are full and each prompt is trained or dropped once") {
  const Dataset data = prompts(97);
  RunConfig config = test::tiny_run();
  config.algorithm.dynamic_sampling = true;
  config.run.deterministic = GENERATE(false, true);
  config.sync.max_staleness = GENERATE(0, 1, 3);
  using Rows = std::vector<std::pair<std::int64_t, std::int64_t>>;
  // Each leg is a run of its own that ends at `leg` more steps.
  const auto run = [&](unsigned seed, std::int64_t leg) {
    std::mt19937 random(seed);
    Rows trained, dropped;
    for (Position position; position.step < 12;) {
      config.trainer.steps = position.step + leg;
      Ledger ledger(config, data, position, Versions(config, 0, {}).older_than(position.step));
      ledger.add_worker(0);
      for (std::vector<Task> open; !ledger.finished();) {
        for (const auto& [worker, task] : ledger.admit(0)) open.push_back(task);
        if (const auto batch = ledger.next_batch(); batch && batch->last) {
          for (const Filtered& group : ledger.filtered()) dropped.emplace_back(group.epoch, group.row);
          for (const Group& group : ledger.finish_step(true, 0)) trained.emplace_back(group.task.epoch, group.task.row);
          continue;
        }
        std::swap(open.at(random() % open.size()), open.back());
        Group group = answer(open.back());
        group.samples.push_back(group.samples[0]);
        group.samples[0].reward = group.task.row % 4 == 0 ? 1 : 0;
        ledger.scored(group);
        open.pop_back();
      }
      position = ledger.position();
      REQUIRE(position.prompts == std::ssize(trained) + std::ssize(dropped));
    }
    REQUIRE(trained.size() == 48);
    for (const auto& [epoch, row] : trained) REQUIRE(row % 4 == 0);
    std::set seen(trained.begin(), trained.end());
    for (const auto& row : dropped) REQUIRE(seen.insert(row).second);
    REQUIRE(std::ranges::count(seen, 0, &Rows::value_type::first) == 97);
    return trained;
  };
  const Rows unbroken = run(0, 12);
  for (unsigned seed = 1; seed < 9; ++seed) {
    const Rows resumed = run(seed, 1 + seed % 4);
    if (config.run.deterministic) CHECK(resumed == unbroken);
  }
}
