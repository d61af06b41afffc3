#include <algorithm>
#include <numeric>
#include <set>

#include <catch2/generators/catch_generators.hpp>

#include "support/models.hpp"
#include <troupe/engine/schedule/ledger.hpp>

using namespace troupe;

namespace {

/// Only every fourth task's two rewards differ.
Group answer(const Task& task) {
  Group group{task, {2, test::sample_of({1}, 0, task.min_version)}};
  group.samples[0].reward = task.index % 4 == 0 ? 1 : 0;
  return group;
}

struct Fates {
  std::vector<Task> trained;
  std::vector<std::int64_t> dropped;
};

/// Answers tasks in random order until the run ends or `steps` have passed.
void drive(Ledger& ledger, const RunConfig& config, std::mt19937& random, std::int64_t steps, Fates& fates) {
  std::vector<Task> open;
  std::int64_t published = ledger.position().step;
  while (!ledger.finished() && steps > 0) {
    for (const Task& task : ledger.admit()) {
      REQUIRE(task.min_version <= published);
      REQUIRE(task.step - 1 - task.min_version <= config.sync.max_staleness);
      open.push_back(task);
    }
    if (const auto batch = ledger.next_batch(); batch && batch->last) {
      const bool publishes = batch->step % config.sync.every_steps == 0;
      if (publishes) published = batch->step;
      const Ledger::Step step = ledger.finish_step(publishes);
      for (const Group& group : step.trained) fates.trained.push_back(group.task);
      for (const Filtered& group : step.dropped) fates.dropped.push_back(group.index);
      --steps;
      continue;
    }
    std::swap(open.at(random() % open.size()), open.back());
    ledger.scored(answer(open.back()));
    open.pop_back();
  }
  if (ledger.finished()) CHECK(open.empty());
}

}  // namespace

TEST_CASE("each task is trained once, in any mode, order of arrival and number of resumes") {
  const std::int64_t size = GENERATE(10, 8, 3, 1);
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    RunConfig config = test::tiny_run();
    config.trainer.steps.reset();
    config.trainer.epochs = 5;
    config.sync.every_steps = 1 + seed % 4;
    config.sync.max_staleness = config.sync.every_steps - 1 + seed / 10;
    Fates fates;
    for (Position position; !Ledger(config, size, position).finished();) {
      Ledger ledger(config, size, position);
      drive(ledger, config, random, 1 + seed % 5, fates);
      position = ledger.position();
    }
    REQUIRE(std::ssize(fates.trained) == 5 * size);
    for (std::int64_t i = 0; i < 5 * size; ++i)
      CHECK(std::pair(fates.trained[i].step, fates.trained[i].index) == std::pair(i / 4 + 1, i));
  }
}

TEST_CASE("a resume at version 100 admits only what the bound allows") {
  RunConfig config = test::tiny_run();
  config.trainer.steps = 200;
  config = completed(config);
  Ledger ledger(config, 50, {100, 400});
  const std::vector<Task> admitted = ledger.admit();
  REQUIRE(admitted.size() == 12);
  CHECK(admitted.front().step == 101);
  CHECK(admitted.back().step == 103);
  CHECK(admitted.back().min_version == 100);
  CHECK(ledger.admit().empty());
  CHECK_THROWS(ledger.scored({admitted.back(), {test::sample_of({1}, 0, 99)}}));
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
    // This happens after a checkpoint of a run that was not deterministic.
    const std::int64_t fallback = Versions(config, step, {}).for_step(step + 1);
    REQUIRE(fallback == step);
  }
}

TEST_CASE("with three of four groups filtered, steps are full and each task is trained or dropped once") {
  RunConfig config = test::tiny_run();
  config.algorithm.dynamic_sampling = true;
  config.run.deterministic = GENERATE(false, true);
  config.sync.max_staleness = GENERATE(0, 1, 3);
  // Each leg is a run of its own that ends at `leg` more steps.
  const auto run = [&](unsigned seed, std::int64_t leg) {
    std::mt19937 random(seed);
    Fates fates;
    for (Position position; position.step < 12;) {
      config.trainer.steps = position.step + leg;
      Ledger ledger(config, 97, position, Versions(config, 0, {}).older_than(position.step));
      drive(ledger, config, random, leg, fates);
      position = ledger.position();
      REQUIRE(position.prompts == std::ssize(fates.trained) + std::ssize(fates.dropped));
    }
    std::vector<std::int64_t> trained(fates.trained.size());
    std::ranges::transform(fates.trained, trained.begin(), &Task::index);
    REQUIRE(trained.size() == 48);
    for (const std::int64_t index : trained) REQUIRE(index % 4 == 0);
    std::set seen(trained.begin(), trained.end());
    for (const std::int64_t index : fates.dropped) REQUIRE(seen.insert(index).second);
    REQUIRE(std::distance(seen.begin(), seen.lower_bound(97)) == 97);
    return trained;
  };
  const std::vector<std::int64_t> unbroken = run(0, 12);
  for (unsigned seed = 1; seed < 9; ++seed) {
    const std::vector<std::int64_t> resumed = run(seed, 1 + seed % 4);
    if (config.run.deterministic) CHECK(resumed == unbroken);
  }
}
