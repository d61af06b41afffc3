#include <map>
#include <set>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include <troupe/engine/schedule/held_out_passes.hpp>
#include <troupe/engine/schedule/pipeline.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;
using Ranks = std::set<std::int64_t>;

namespace {

Group answer(const Task& task) { return {task, {test::sample_of({1}, 0, task.min_version)}}; }

/// A pipeline with all its workers, whose reward answers at once.
struct Staffed {
  struct Sent {
    std::string role;
    std::int64_t rank;
    Task task;
  };

  explicit Staffed(const RunConfig& given)
      : config(completed(given)), roles(config), pipeline(config, roles, std::bind_front(&Staffed::take, this)) {
    for (const RoleSpec& role : roles) {
      for (std::int64_t rank = 0; rank < role.count; ++rank) pipeline.add_worker(role.name, rank);
    }
    pipeline.await_step(1, 0);
  }

  void take(const std::string& role, std::int64_t rank, const Pipeline::Order& order) {
    if (const auto* task = std::get_if<Task>(&order)) sent.push_back({role, rank, *task});
    if (const auto* cancel = std::get_if<Cancel>(&order)) cancelled.emplace_back(rank, cancel->task);
    if (const auto* group = std::get_if<Group>(&order)) sent.push_back({role, rank, group->task});
  }

  void add(std::int64_t count, Task task = {.step = 1}) {
    for (task.row = 0; task.row < count; ++task.row) {
      task.index = next_index++;
      pipeline.add({task});
    }
  }

  /// Returns what goes out now to the samplers and the stages.
  std::vector<Sent> dispatch(double now = 0, bool is_training_over = false) {
    std::vector<Sent> others;
    for (pipeline.dispatch(now, is_training_over); !sent.empty(); pipeline.dispatch(now, is_training_over)) {
      for (const Sent& one : std::exchange(sent, {}))
        one.role == reward_role ? pipeline.receive(answer(one.task)) : others.push_back(one);
    }
    return others;
  }

  RunConfig config;
  RoleTable roles;
  Pipeline pipeline;
  std::vector<Sent> sent;
  std::vector<std::pair<std::int64_t, std::int64_t>> cancelled;
  std::int64_t next_index = 0;
};

}  // namespace

TEST_CASE("a rollout that never returns is named, cancelled at its deadline and issued again") {
  RunConfig config = test::tiny_run();
  config.rollout.workers = 2;
  config.rollout.deadline_seconds = 10;
  Staffed job(config);
  job.add(1);
  const auto [role, worker, lost] = job.dispatch(100).at(0);
  CHECK(job.pipeline.waiting_for() == "training row 0 of step 1 (rollout worker 0)");
  CHECK(job.pipeline.reissue_overdue(109).empty());

  REQUIRE(job.pipeline.reissue_overdue(110).size() == 1);
  CHECK(job.cancelled == std::vector{std::pair(worker, lost.id)});
  const Staffed::Sent again = job.dispatch(110).at(0);
  CHECK(again.rank != worker);
  job.pipeline.receive(answer(lost));
  job.dispatch(110);
  CHECK(job.pipeline.take_finished().empty());

  SECTION("its replacement completes it") {
    job.pipeline.receive(answer(again.task));
    job.dispatch(110);
    CHECK(job.pipeline.take_finished().size() == 1);
  }
  SECTION("the third miss ends the run") {
    CHECK(job.pipeline.reissue_overdue(120).size() == 1);
    job.dispatch(120);
    CHECK_THROWS_WITH(job.pipeline.reissue_overdue(130), ContainsSubstring("3 times"));
  }
}

TEST_CASE("a pass in mid-run leaves half of the samplers to training, and the last takes all") {
  RunConfig config = test::tiny_run();
  config.rollout.workers = 4;
  Staffed job(config);
  job.add(40, {.held_out = true});
  job.add(12);
  std::map<bool, Ranks> workers;
  for (const auto& [role, rank, task] : job.dispatch()) {
    workers[task.held_out].insert(rank);
    job.pipeline.receive(answer(task));
  }
  CHECK(workers[false] == Ranks{0, 1});
  CHECK(workers[true] == Ranks{2, 3});
  job.add(40, {.held_out = true, .step = 6});
  for (const auto& sent : job.dispatch(0, /*is_training_over=*/true)) workers[true].insert(sent.rank);
  CHECK(workers[true].size() == 4);
}

TEST_CASE("a sampler that joins gets tasks, and what it owes when it leaves goes to the others") {
  Staffed job(test::tiny_run());
  job.pipeline.add_worker(sampler_role, 7);
  job.add(12);
  std::vector<Task> owed;
  for (const auto& [role, rank, task] : job.dispatch()) {
    if (rank == 7) owed.push_back(task);
  }
  REQUIRE(owed.size() == 6);
  job.pipeline.receive(answer(owed[0]));
  job.pipeline.remove_worker(sampler_role, 7);
  // Its late answer counts for nothing.
  job.pipeline.receive(answer(owed[1]));
  const auto again = job.dispatch();
  CHECK(again.size() == 5);
  for (const auto& sent : again) CHECK(sent.rank == 0);
  CHECK(job.pipeline.take_finished().size() == 1);
}

TEST_CASE("deterministic steps that overlap go to different samplers, so none waits for the other's longest sample") {
  RunConfig config = test::tiny_run();
  config.run.deterministic = true;
  config.sync.max_staleness = 2;
  config.rollout.workers = 4;
  Staffed job(config);
  for (std::int64_t version = 0; version < 8; ++version) {
    job.add(4, {.step = version + 3, .min_version = version});
    Ranks used;
    for (const auto& sent : job.dispatch()) used.insert(sent.rank);
    CHECK(used == (version % 2 == 0 ? Ranks{0, 1} : Ranks{2, 3}));
  }
}

TEST_CASE("a stage holds two groups at a time, the oldest step's first, and only those of its data sources") {
  RunConfig config = test::tiny_run();
  config.composition.roles.push_back({.name = "stage", .data_sources = {"math*"}});
  Staffed job(config);
  job.add(2, {.step = 2, .source = "math/hard"});
  job.add(3, {.step = 1, .source = "math"});
  job.add(1, {.step = 1, .source = "code"});
  for (const auto& sent : job.dispatch()) job.pipeline.receive(answer(sent.task));
  std::vector<std::int64_t> steps;
  for (auto held = job.dispatch(); !held.empty(); held = job.dispatch()) {
    CHECK(held.size() <= 2);
    for (const auto& sent : held) {
      steps.push_back(sent.task.step);
      job.pipeline.receive(answer(sent.task));
    }
  }
  CHECK(steps == std::vector<std::int64_t>{1, 1, 1, 2, 2});
  CHECK(job.pipeline.take_finished().front().task.source == "code");
}

TEST_CASE("a pass comes back whole, in the order of its rows, and after any earlier pass") {
  const RunConfig config = completed(test::tiny_run());
  const Dataset data(std::vector<Prompt>{{0, {1}, "answer", "source", "{}"}, {1, {1}}, {2, {1}}});
  HeldOutPasses passes(config, data, {}, /*has_reward=*/true);
  const std::vector<Group> first = passes.begin(0);
  CHECK(first.at(0).task.answer + first.at(0).task.source + first.at(0).task.fields == "answersource{}");
  CHECK(passes.begin(0).empty());
  for (const Group& group : passes.begin(6)) passes.add(answer(group.task));
  for (const int row : {2, 0, 1}) {
    CHECK_FALSE(passes.finish());
    passes.add(answer(first.at(row).task));
  }
  for (const int step : {0, 6}) {
    const Task last = passes.finish().value_or(HeldOutRecord()).groups.at(2).task;
    CHECK((last.step == step && last.row == 2));
  }
  CHECK(passes.empty());
}
