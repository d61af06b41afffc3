#include <cmath>
#include <map>
#include <random>
#include <vector>

#include <catch2/catch_test_macros.hpp>

#include <troupe/kernels/sampling/sampling.hpp>

using namespace troupe;

namespace {

/// The share of evenly spread quantiles that each token gets.
std::map<int, double> shares(const std::vector<float>& logits, const Distribution& distribution) {
  constexpr int draws = 4000;
  std::map<int, double> result;
  for (int i = 0; i < draws; ++i) result[draw_token(logits, distribution, (i + 0.5) / draws).token] += 1.0 / draws;
  return result;
}

void check_shares(const std::map<int, double>& got, const std::map<int, double>& expected) {
  REQUIRE(got.size() == expected.size());
  for (const auto& [token, share] : expected) CHECK(std::abs(got.at(token) - share) < 1e-3);
}

}  // namespace

TEST_CASE("tokens are drawn with their probability, cut by top-k, then top-p, then min-p") {
  std::vector<float> logits(1500, -200);
  const std::map<int, double> whole{{3, 0.1}, {600, 0.4}, {601, 0.2}, {1499, 0.3}};
  for (const auto& [token, share] : whole) logits[token] = static_cast<float>(std::log(share) + 7);

  check_shares(shares(logits, {}), whole);
  check_shares(shares(logits, {.top_k = 5000}), whole);
  check_shares(shares(logits, {.temperature = 0}), {{600, 1}});
  check_shares(shares(logits, {.temperature = 0.5}), {{3, 1 / 30.}, {600, 16 / 30.}, {601, 4 / 30.}, {1499, 9 / 30.}});
  check_shares(shares(logits, {.top_k = 2}), {{600, 4 / 7.}, {1499, 3 / 7.}});
  check_shares(shares(logits, {.top_p = 0.75}), {{600, 4 / 9.}, {601, 2 / 9.}, {1499, 3 / 9.}});
  check_shares(shares(logits, {.top_k = 3, .top_p = 0.75}), {{600, 4 / 7.}, {1499, 3 / 7.}});
  check_shares(shares(logits, {.min_p = 0.4}), {{600, 4 / 9.}, {601, 2 / 9.}, {1499, 3 / 9.}});
  check_shares(shares(logits, {.temperature = 0.5, .min_p = 0.4}), {{600, 16 / 25.}, {1499, 9 / 25.}});
  check_shares(shares(logits, {.top_p = 0.5, .min_p = 0.6}), {{600, 4 / 7.}, {1499, 3 / 7.}});
  check_shares(shares(logits, {.top_k = 3, .min_p = 1}), {{600, 1}});
  CHECK(draw_token(logits, {}, 0).token == 3);
  CHECK(draw_token(logits, {}, std::nextafter(1.0, 0.0)).token == 1499);
}

TEST_CASE("a draw's log-prob is over the whole vocabulary, at the temperature") {
  std::mt19937 random(1);
  for (int round = 0; round < 50; ++round) {
    std::vector<float> logits(1 + random() % 3000);
    for (float& logit : logits) logit = std::normal_distribution<float>(-50, 4)(random);
    const Distribution distribution{
        .temperature = 0.6 + round * 0.02, .top_k = round % 3, .top_p = round % 2 != 0 ? 0.5 : 1};
    const Draw draw = draw_token(logits, distribution, round / 50.0);
    double total = 0;
    for (const float logit : logits) total += std::exp(logit / distribution.temperature);
    CHECK(std::abs(draw.logprob - (logits[draw.token] / distribution.temperature - std::log(total))) < 1e-5);
  }
}

TEST_CASE("logits that are not finite are an error") {
  CHECK_THROWS(draw_token(std::vector<float>{0, NAN, 1}, {}, 0.5));
  CHECK_THROWS(draw_token(std::vector<float>{0, INFINITY}, {}, 0.5));
}
