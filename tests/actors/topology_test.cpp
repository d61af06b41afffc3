#include <algorithm>
#include <atomic>
#include <chrono>
#include <set>
#include <thread>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/caller.hpp"
#include <troupe/actors/topology.hpp>
#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/io/formats/jsonl.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

std::vector<Json> lines_of(const fs::path& path) {
  std::vector<Json> lines;
  read_jsonl(path, [&](const JsonRow& row) { lines.push_back(row.value); });
  return lines;
}

double by_length(const Completion& completion) { return static_cast<double>(completion.text.size()); }

}  // namespace

TEST_CASE("every mode keeps its staleness bound and trains each prompt once") {
  struct Mode {
    std::int64_t staleness, every;
    bool partial, recompute;
  };
  const Mode mode = GENERATE(Mode{0, 1, true, false}, Mode{2, 3, true, false}, Mode{1, 2, false, false},
                             Mode{3, 2, false, false}, Mode{2, 1, true, false}, Mode{2, 1, true, true});
  const auto [ranks, workers] = GENERATE(std::pair(1, 1), std::pair(2, 3));
  CAPTURE(mode.staleness, mode.every, mode.partial, mode.recompute, workers);
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.sync = {mode.staleness, mode.every, mode.partial, mode.recompute, 0.01};
  config.trainer.steps = 13;
  config.trainer.ranks = ranks;
  config.rollout.max_new_tokens = 60;
  config.rollout.max_sequences = 12;
  CHECK(Topology(config).rollout_workers(workers).reward(by_length).run().step == 13);

  std::set<std::pair<int, int>> samples;
  std::int64_t stalest = 0;
  for (const Json& line : lines_of(dir / "rollouts.jsonl")) {
    const auto versions = line["versions"].get<std::vector<std::int64_t>>();
    const std::int64_t trained = line["step"].get<std::int64_t>() - 1;
    REQUIRE((std::ranges::is_sorted(versions) && versions.back() <= trained && versions.back() % mode.every == 0));
    if (!mode.partial) REQUIRE(versions.front() == versions.back());
    stalest = std::max(stalest, trained - versions.front());
    samples.emplace(line["row"], line["sample"]);
  }
  CHECK(samples.size() == std::size_t{13} * 4 * 8);
  CHECK(stalest <= mode.staleness);
  CHECK(stalest >= mode.every - 1);
  for (const Json& line : lines_of(dir / "metrics.jsonl")) CHECK(line["logprob_gap_max"] < 1e-4);
  CHECK(lines_of(dir / "validation.jsonl").size() == 2);
}

TEST_CASE("four workers draw the samples that one does") {
  const auto first_step = [](int workers) {
    const test::TempDir dir;
    RunConfig config = test::tiny_run(dir.path());
    config.trainer.steps = 1;
    Topology(config).rollout_workers(workers).run();
    return read_file(dir / "rollouts.jsonl");
  };
  CHECK(first_step(4) == first_step(1));
}

TEST_CASE("a reward that throws stops the run with its message, and the finished steps are kept") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.sync.max_staleness = 0;
  config.validation.at_start = false;
  int calls = 0;
  const auto reward = [&](const Completion& completion) {
    if (++calls > 3 * 32) throw std::runtime_error("the judge is down");
    return by_length(completion);
  };
  CHECK_THROWS_WITH(Topology(config).reward(reward).run(),
                    ContainsSubstring("reward 0 failed") && ContainsSubstring("the judge is down"));
  REQUIRE(list_checkpoints(dir.path()).size() == 1);
  CHECK(list_checkpoints(dir.path()).back().step == 3);
  CHECK(Topology(config).reward(by_length).run().step == 6);
  CHECK(lines_of(dir / "metrics.jsonl").size() == 6);
}

TEST_CASE("a reward that gives no numbers stops the run with that reason") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.trainer.steps = 50;
  config.reward.retries = 1;
  CHECK_THROWS_WITH(Topology(config).reward([](const Completion&) { return NAN; }).run(),
                    ContainsSubstring("no score") && ContainsSubstring("got no number"));
  for (const Json& line : lines_of(dir / "metrics.jsonl")) CHECK(line["skipped_steps"] == line["step"]);
}

TEST_CASE("a run that stalls ends, and says what it waited for") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.run.stall_seconds = 2;
  config.validation.at_start = false;
  const auto stuck = [log = dir / "events.jsonl"](const Completion&) {
    while (read_file(log).find("\"end\"") == std::string::npos)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return 0;
  };
  CHECK_THROWS_WITH(Topology(config).reward(stuck).run(), ContainsSubstring("waiting for training row"));
}

TEST_CASE("a group that misses its deadline is issued again, and trained once") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir.path());
  config.rollout.deadline_seconds = 2;
  config.trainer.steps = 1;
  config.validation.at_start = false;
  const auto late = [log = dir / "events.jsonl"](const Completion& completion) {
    while (read_file(log).find("reissued") == std::string::npos)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return by_length(completion);
  };
  CHECK(Topology(config).reward(late).run().step == 1);
  CHECK(lines_of(dir / "rollouts.jsonl").size() == 32);
}

TEST_CASE("runs in one process leave no descriptor behind") {
  const auto run_and_count = [] {
    const test::TempDir dir;
    RunConfig config = test::tiny_run(dir.path());
    config.trainer.ranks = 2;
    Topology(config).run();
    return std::distance(fs::directory_iterator("/proc/self/fd"), {});
  };
  const auto descriptors = run_and_count();
  for (int i = 0; i < 5; ++i) CHECK(run_and_count() == descriptors);
}

TEST_CASE("a C++ tool is called, and a C++ reward sees the episode") {
  const test::TempDir dir;
  RunConfig config = test::tiny_run(dir / "run");
  config.model.path = test::save_caller(dir / "model");
  write_file(dir / "rows.jsonl", R"({"prompt": "12"})");
  config.data.task = "";
  config.data.train = {dir / "rows.jsonl"};
  config.data.chat = true;
  config.rollout.max_new_tokens = 60;
  config.cluster.colocate = GENERATE(false, true);
  const auto echo = [](std::string_view arguments) { return std::string(arguments); };
  const auto messages = [](const Completion& one) { return static_cast<double>(parse_json(one.messages, "").size()); };
  CHECK(Topology(config).tool(test::count_schema, echo).reward(messages).run().step == 6);
  std::size_t outputs = 0;
  for (const Json& line : lines_of(dir / "run/rollouts.jsonl")) {
    CHECK(line["reward"] == line["messages"].size());
    for (const Json& message : line["messages"]) outputs += message["content"] == R"({"by":1})" ? 1 : 0;
  }
  CHECK(outputs > 20);
}
