#include <random>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/monitor/health.hpp>
#include <troupe/engine/monitor/live_view.hpp>
#include <troupe/engine/monitor/trace.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

Json healthy_step(int step) {
  return {{"step", step},
          {"reward_mean", 0.5},
          {"entropy", 2},
          {"samples", 32},
          {"cut_off_samples", 8},
          {"equal_reward_groups", 2},
          {"groups", 4},
          {"filtered_groups", 0},
          {"staleness_max", 2},
          {"logprob_gap_mean", 0.1},
          {"logprob_gap_max", 1e-5}};
}

std::string text_of(const std::vector<Terminal::Row>& rows) {
  std::string text;
  for (const Terminal::Row& row : rows) {
    for (const Terminal::Piece& piece : row) text += piece.text;
    text += '\n';
  }
  return text;
}

}  // namespace

TEST_CASE("a gap in float32 is warned of although the steps around it show none") {
  RunConfig config;
  config.model.dtype = config.rollout.dtype = "float32";
  Health health(config);
  for (int step = 1; step <= 10; ++step) health.step(healthy_step(step));
  Json checked = healthy_step(11);
  checked["logprob_gap_max"] = 0.02;
  CHECK(health.step(checked).size() == 1);
}

TEST_CASE("each sign of trouble is warned of once, and a healthy run gets no warning") {
  const auto [key, value, words] = GENERATE(table<std::string, double, std::string>({
      {"cut_off_samples", 30, "cut off at 256 tokens"},
      {"equal_reward_groups", 4, "equal rewards"},
      {"filtered_groups", 40, "equal rewards"},
      {"entropy", 0.01, "entropy has collapsed from 2 to 0.01"},
      {"logprob_gap_max", 0.3, "under the same weights"},
      {"logprob_gap_mean", 2, "Lower sync.max_staleness"},
  }));
  RunConfig config;
  config.model.dtype = config.rollout.dtype = "float32";
  Health health(config);
  for (int step = 1; step <= 10; ++step) CHECK(health.step(healthy_step(step)).empty());
  std::vector<std::string> warnings;
  for (int step = 11; step <= 30; ++step) {
    Json line = healthy_step(step);
    line[key] = value;
    std::ranges::move(health.step(line), std::back_inserter(warnings));
  }
  REQUIRE(warnings.size() == 1);
  CHECK_THAT(warnings[0], ContainsSubstring(words));
}

TEST_CASE("a track's spans never overlap, and add up to its busy time") {
  std::mt19937 random(GENERATE(1U, 2U, 3U));
  RunConfig config;
  config.trainer.ranks = 2;
  Timeline timeline{RoleTable(config)};
  std::map<std::string, double> ends;
  double now = 100, total = 0;
  const auto take = [&](const Span& span) {
    CHECK((span.begin >= ends[span.track] && span.end >= span.begin));
    ends[span.track] = span.end;
    total += span.end - span.begin;
  };
  for (int i = 0; i < 300; ++i) {
    // Sometimes a clock goes back.
    now += static_cast<double>(random() % 10) - 1;
    const Doing doing{"trainer", static_cast<std::int64_t>(random() % 2), random() % 3 == 0 ? "" : "train", -1, now};
    if (const auto span = timeline.note(doing)) take(*span);
  }
  std::ranges::for_each(timeline.close(now + 10), take);
  CHECK(total > 100);
  CHECK(timeline.busy(now + 20).roles.front().value == total / 2);
}

TEST_CASE("a trace goes on after a kill in mid-line, and a full one is set aside whole") {
  const test::TempDir dir;
  TraceFile(dir.path()).write({"trainer 0", "train", 1, 2});
  File(dir / "trace.json", File::Mode::append).write(R"({"ph":"X","na)");
  TraceFile trace(dir.path(), 1000);
  for (int i = 2; i < 20; ++i) trace.write({i % 2 == 0 ? "rollout 0" : "trainer 0", "work", 1.0 * i, i + 0.5});
  trace.close();
  int spans = 0;
  for (const char* name : {"trace.old.json", "trace.json"}) {
    std::map<int, std::string> tracks;
    for (const Json& event : parse_json(read_file(dir / name), name)) {
      if (event["name"] == "thread_name") CHECK(tracks.emplace(event["tid"], event["args"]["name"]).second);
      if (event["ph"] != "X") continue;
      CHECK(event["ts"] == ++spans * 1000000);
      CHECK(tracks.at(event["tid"]) == (spans % 2 == 0 ? "rollout 0" : "trainer 0"));
    }
  }
  CHECK(spans == 19);
}

TEST_CASE("the live view takes its rates from the last half minute") {
  LiveView view(0, 0, 8, /*unicode=*/false);
  for (int step = 1; step <= 4; ++step) {
    view.step({{"step", step}, {"reward_mean", step / 4.0}, {"elapsed_seconds", 25 * step}, {"staleness_mean", 1.5}});
  }
  const auto rows_at = [&](double seconds, std::int64_t tokens, double trainer, double rollout) {
    Status status;
    status.elapsed_seconds = seconds;
    status.tokens_sampled = tokens;
    return text_of(view.rows(status, {{{"trainer", trainer}, {"rollout", rollout}, {"reward", 0}}}));
  };
  rows_at(1, 0, 0, 0);
  rows_at(80, 100, 10, 10);
  const std::string text = rows_at(100, 1100, 25, 15);
  for (const char* part :
       {"4/8", "1:40 gone, 1:40 left", "_-+#", "50 tokens/s, staleness 1.50", "trainer 75%, rollout 25%, reward 0%"}) {
    CHECK_THAT(text, ContainsSubstring(part));
  }
}
