#include <deque>
#include <random>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include <troupe/engine/reward/outage_watch.hpp>

using namespace troupe;

namespace {

/// Scores groups in a random order. The reward declines every fifth row, and is down for some of its calls.
struct Trial {
  Trial(unsigned seed, int first_down, int calls_down) : random(seed), down(first_down, first_down + calls_down) {}

  void run(std::int64_t groups) {
    for (std::int64_t id = 0; failure.empty() && (id < groups || !queue.empty() || probe_is_due);) {
      if (id < groups && (queue.empty() || random() % 2 == 0)) {
        queue.push_back({{.id = id, .row = id}, std::vector<Trajectory>(16)});
        watch.remember(queue.back());
        ++id;
      } else if (probe_is_due && (queue.empty() || random() % 2 == 0)) {
        probe_is_due = false;
        follow(watch.probe());
      } else {
        std::swap(queue.front(), queue[random() % queue.size()]);
        Group group = std::move(queue.front());
        queue.pop_front();
        const bool is_down = calls >= down.first && calls < down.second;
        ++calls;
        for (Trajectory& sample : group.samples) sample.reward = is_down || group.task.row % 5 == 4 ? NAN : 1;
        follow(watch.scored(std::move(group), 0));
      }
    }
  }

  void follow(OutageWatch::Orders orders) {
    std::ranges::move(orders.to_score, std::back_inserter(queue));
    for (const Group& group : orders.to_pass_on) CHECK(passed.emplace(group.task.row, group.samples[0].reward).second);
    probe_is_due = probe_is_due || orders.pause_seconds;
    failure = std::move(orders.failure);
  }

  std::mt19937 random;
  std::pair<int, int> down;
  OutageWatch watch{{"the judge", 20, 1000}};
  std::deque<Group> queue;
  std::map<std::int64_t, double> passed;
  std::string failure;
  int calls = 0;
  bool probe_is_due = false;
};

}  // namespace

TEST_CASE("only a row that the reward declines goes on without a score, whenever an outage strikes") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    const bool ends = seed % 3 != 0;
    Trial trial(seed, static_cast<int>(seed % 20), ends ? static_cast<int>(seed % 17) : 1'000'000);
    trial.run(30);
    CAPTURE(seed);
    for (const auto& [row, reward] : trial.passed) CHECK(std::isnan(reward) == (row % 5 == 4));
    if (ends) CHECK((trial.failure.empty() && trial.passed.size() == 30));
    if (!ends) CHECK_THAT(trial.failure, Catch::Matchers::StartsWith("the judge gives no score"));
  }
}
