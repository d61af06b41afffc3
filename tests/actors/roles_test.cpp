#include <atomic>
#include <sstream>
#include <thread>

#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/models.hpp"
#include "support/refusals.hpp"
#include <troupe/actors/topology.hpp>
#include <troupe/actors/typed_roles.hpp>
#include <troupe/io/formats/json.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

void pass(Group& /*group*/, const Worker& /*worker*/) {}

std::vector<Json> lines_of(const fs::path& file) {
  std::vector<Json> lines;
  std::istringstream text(read_file(file));
  for (std::string line; std::getline(text, line);) lines.push_back(parse_json(line, "a log"));
  return lines;
}

/// The first sample of each group that was trained.
std::vector<Json> groups_of(const RunConfig& config) {
  std::vector<Json> lines = lines_of(fs::path(config.run.dir) / "rollouts.jsonl");
  std::erase_if(lines, [](const Json& line) { return line["sample"] != 0; });
  return lines;
}

/// It picks the row that is the number of results that it has had. Both actors take an argument, since CAF 0.17 follows
/// a null pointer to spawn a function without any, which UBSan reports.
SourceActor::behavior_type counting_source(std::int64_t first) {
  const auto results = std::make_shared<std::int64_t>(first);
  return {[=](NextPick) { return Pick{.row = *results}; }, [=](const TaskResult&) { ++*results; },
          [=](SaveSource) { return SavedSource{std::to_string(*results)}; },
          [=](const SavedSource& saved) { *results = std::stoll(saved.bytes); }};
}

ListenerActor::behavior_type stopping_listener(std::int64_t step) {
  return {[step](const RunEvent& line, const Control& control) {
    if (line.name == "step" && line.step == step) control.stop();
  }};
}

}  // namespace

TEST_CASE("a source that is a typed actor has each result once, across resumes") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.sync.max_staleness = 0;
  for (const int steps : {1, 3, 4}) {
    config.trainer.steps = steps;
    Topology(config)
        .add({.name = "counter", .source = source_actor([](const Worker& worker) {
                                   return worker.system->spawn<caf::detached>(counting_source, 0);
                                 })})
        .run();
  }
  const std::vector<Json> groups = groups_of(config);
  REQUIRE(groups.size() == 16);
  for (const Json& group : groups) CHECK(group["row"] == 4 * (group["step"].get<int>() - 1));
}

TEST_CASE("a source gives rows of its own, token prompts and finished samples") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.trainer.steps = 2;
  const auto pick = [](std::int64_t index, const Worker&) -> Pick {
    if (index % 3 == 0) return {.json = R"({"prompt": "1 2", "answer": "2"})"};
    if (index % 3 == 1) return {.prompt = {5, 6, 7}};
    return {.prompt = {5}, .samples = {{.tokens = {8, 9}, .logprobs = {-1, -2}}, {.tokens = {9}, .logprobs = {-3}}}};
  };
  Topology(config).add({.name = "maker", .source = source_of(pick)}).run();
  const std::vector<Json> groups = groups_of(config);
  REQUIRE(groups.size() == 8);
  CHECK(groups[0]["prompt_ids"] == groups[3]["prompt_ids"]);
  CHECK(groups[4]["prompt_ids"] == Json{5, 6, 7});
  CHECK(groups[5]["completion_ids"] == Json{8, 9});
}

TEST_CASE("a pick that is not valid ends the run by its index, and the steps before it are saved") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.sync.max_staleness = 0;
  const Pick bad = GENERATE(Pick{}, Pick{.row = 1'000'000}, Pick{.json = "[1]"}, Pick{.prompt = {-1}},
                            Pick{.prompt = {1}, .samples = {{.tokens = {1}}}});
  const auto pick = [&](std::int64_t index, const Worker&) { return index == 9 ? bad : Pick{.row = index}; };
  CHECK_THAT(test::refusal([&] { Topology(config).add({.name = "faulty", .source = source_of(pick)}).run(); }),
             ContainsSubstring("pick 9 of the source"));
  CHECK(fs::exists(fs::path(config.run.dir) / "checkpoints/step_2"));
}

TEST_CASE("a stage that throws or hangs is replaced, and its groups are scored once") {
  const test::TempDir dir;
  const RunConfig config = test::tiny_run(dir.path());
  const bool hangs = GENERATE(false, true);
  const auto calls = std::make_shared<std::atomic<int>>();
  const auto stage = [=](Group& group, const Worker&) {
    for (Trajectory& sample : group.samples) sample.reward += 100;
    if (++*calls != 5) return;
    if (!hangs) throw std::runtime_error("once");
    // It returns only when another worker has taken over.
    while (*calls == 5) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  };
  Topology(config).add({.name = "bonus", .stage = stage, .deadline_seconds = hangs ? 3. : 600}).run();
  const std::vector<Json> groups = groups_of(config);
  CHECK(groups.size() == 24);
  for (const Json& group : groups) CHECK((group["reward"] >= 100 && group["reward"] <= 101));
  CHECK_THAT(read_file(fs::path(config.run.dir) / "events.jsonl"),
             ContainsSubstring("a new thread takes its place (1 of"));
}

TEST_CASE("a stage that keeps failing, or changes what was sampled, ends the run by its name") {
  const test::TempDir dir;
  const auto [stage, words] = GENERATE(table<StageFunction, std::string>({
      {[](Group&, const Worker&) { throw std::runtime_error("always"); }, "cluster.max_restarts"},
      {[](Group& group, const Worker&) { ++group.samples[0].tokens[0]; }, "changed a sample's tokens"},
      {[](Group& group, const Worker&) { group.samples[0].token_advantages.resize(99); }, "for each token"},
  }));
  CHECK_THROWS_WITH(Topology(test::tiny_run(dir.path())).add({.name = "broken", .stage = stage}).run(),
                    ContainsSubstring("broken 0 failed") && ContainsSubstring(words));
}

TEST_CASE("stages follow each other in order, and a dropped group makes room for the next task") {
  const test::TempDir dir;
  const RunConfig config = test::tiny_run(dir.path());
  const auto first = [](Group& group, const Worker&) {
    for (Trajectory& sample : group.samples) sample.reward = 3;
    if (group.task.held_out || group.task.index % 3 == 0) group.dropped = "third";
  };
  const auto second = [](Group& group, const Worker&) {
    for (Trajectory& sample : group.samples) sample.reward *= 2;
  };
  Topology(config).add({.name = "first", .stage = first, .count = 2}).add({.name = "second", .stage = second}).run();
  const std::vector<Json> groups = groups_of(config), dropped = lines_of(fs::path(config.run.dir) / "dropped.jsonl");
  CHECK(groups.size() == 24);
  for (const Json& group : groups) CHECK(group["reward"] == 6);
  CHECK(dropped.size() == 12);
  for (const Json& group : dropped) CHECK(group["reason"] == "third");
  CHECK(lines_of(fs::path(config.run.dir) / "validation.jsonl").back()["reward_mean"] == 6);
  CHECK_THAT(test::refusal([&] { Topology(config).run(); }), ContainsSubstring("stages: first, second -> none"));
}

TEST_CASE("a run needs a reward unless one of its roles gives that") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir / "run");
  config.data.task.clear();
  Role source{.name = "a", .source = source_of([](std::int64_t, const Worker&) {
                             return Pick{.prompt = {5}, .samples = {{.tokens = {8}, .logprobs = {-1}, .reward = 2.5}}};
                           })};
  CHECK_THAT(test::refusal([&] { Topology(config).add(source).add({.name = "b", .stage = pass}).run(); }),
             ContainsSubstring("reward.type is missing"));
  source.gives_rewards = true;
  Topology(config).add(source).run();
  CHECK(groups_of(config).at(0)["reward"] == 2.5);
}

TEST_CASE("a listener that is a typed actor stops the run") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.trainer.steps = 1'000'000;
  const auto spawn = [](const Worker& worker) { return worker.system->spawn<caf::detached>(stopping_listener, 2); };
  const RunResult result = Topology(config).add({.name = "stopper", .listener = listener_actor(spawn)}).run();
  CHECK((result.step >= 2 && result.final_model.empty()));
  const auto pooled = [](const Worker& worker) { return worker.system->spawn(stopping_listener, 2); };
  CHECK_THROWS_WITH(Topology(config).add({.name = "stopper", .listener = listener_actor(pooled)}).run(),
                    ContainsSubstring("caf::detached"));
}

TEST_CASE("a topology that cannot work is refused before it has a run folder") {
  using Where = Location::Where;
  const test::TempDir dir;
  const RunConfig config = test::tiny_run(dir / "run");
  const SourceFactory source = source_of([](std::int64_t, const Worker&) { return Pick{.row = 0}; });
  const auto refusal = [&](const std::vector<Role>& roles, const std::string& placed = "") {
    Topology job(config);
    for (const Role& role : roles) job.add(role);
    if (!placed.empty()) job.place(placed, {});
    return test::refusal([&] { job.run(); });
  };
  CHECK_THAT(refusal({{.name = "idle"}}), ContainsSubstring("exactly one of source, stage and listener"));
  CHECK_THAT(refusal({{.name = "A b", .stage = pass}}), ContainsSubstring("no name for a role"));
  CHECK_THAT(refusal({{.name = "trainer", .stage = pass}}), ContainsSubstring("two roles are named trainer"));
  CHECK_THAT(refusal({{.name = "a", .stage = pass, .count = 0}}), ContainsSubstring("from 1 to 1024 workers"));
  CHECK_THAT(refusal({{.name = "a", .source = source}, {.name = "b", .source = source}}),
             ContainsSubstring("one source"));
  CHECK_THAT(refusal({{.name = "a", .source = source, .count = 2}}), ContainsSubstring("Give it one worker"));
  CHECK_THAT(refusal({{.name = "a", .stage = pass, .location = {Where::own_processes}}}),
             ContainsSubstring("Processes"));
  CHECK_THAT(refusal({{.name = "a", .stage = pass, .model = dir / "none"}}), ContainsSubstring("none"));
  CHECK_THAT(refusal({}, "teacher"), ContainsSubstring("no role \"teacher\" to place"));
  CHECK_FALSE(fs::exists(config.run.dir));
}
