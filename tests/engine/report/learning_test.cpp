#include <random>

#include <catch2/catch_test_macros.hpp>

#include <troupe/engine/report/learning.hpp>

using namespace troupe;

namespace {

/// Counts the runs of 1,000 whose advice begins with `verdict`. The reward has noise, and changes by `gain` times that.
int count_verdicts(int steps, double gain, std::string_view verdict) {
  std::mt19937 random(steps);
  std::normal_distribution<double> noise;
  int count = 0;
  for (int run = 0; run < 1000; ++run) {
    History history;
    for (int step = 1; step <= steps; ++step)
      history.curves["reward_mean"].emplace_back(step, gain * step / steps + noise(random));
    if (learning_advice_for(history).starts_with(verdict)) ++count;
  }
  return count;
}

}  // namespace

TEST_CASE("noise is seldom taken for learning, and a trend seldom for noise") {
  for (const int steps : {12, 40, 200}) {
    CAPTURE(steps);
    CHECK(count_verdicts(steps, 0, "The run shows no clear learning") >= 930);
    CHECK(count_verdicts(steps, 8, "The run learns") >= 950);
    CHECK(count_verdicts(steps, -8, "The run gets worse") >= 950);
  }
  CHECK(count_verdicts(11, 8, "The run") == 0);
}
