#include <algorithm>
#include <cmath>
#include <random>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "support/ranks.hpp"
#include <troupe/io/error.hpp>

using namespace troupe;

TEST_CASE("sums of any length are right, and every rank gets the same bits") {
  const std::size_t size = GENERATE(2, 3, 5);
  const auto ranks = test::form_group(size);
  std::mt19937 random(size);
  for (const std::size_t count : {1, 2, 7, 1000, 262145, 1500001}) {
    CAPTURE(size, count);
    std::vector<std::vector<float>> values(size, std::vector<float>(count));
    std::vector<double> expected(count);
    for (auto& own : values) {
      for (std::size_t i = 0; i < count; ++i) expected[i] += own[i] = std::uniform_real_distribution(-1.F, 1.F)(random);
    }
    test::on_each_rank(size, [&](std::size_t rank) {
      ranks[rank]->start_sum(std::span(values[rank]).first(count / 2), nullptr);
      ranks[rank]->wait(ranks[rank]->start_sum(std::span(values[rank]).subspan(count / 2), nullptr));
    });
    CHECK(std::ranges::equal(values[0], expected, [](double got, double sum) { return std::abs(got - sum) < 1e-6; }));
    CHECK(std::ranges::count(values, values[0]) == std::ssize(values));
  }
}

TEST_CASE("a scattered sum and a gather of its parts make a whole sum") {
  const std::size_t size = GENERATE(2, 3, 4), part = GENERATE(1, 7, 300001);
  const auto ranks = test::form_group(size);
  std::vector<std::vector<float>> values(size, std::vector<float>(size * part));
  std::vector<float> expected(size * part);
  for (std::size_t rank = 0; rank < size; ++rank) {
    for (std::size_t i = 0; i < expected.size(); ++i)
      expected[i] += values[rank][i] = static_cast<float>(i % 1000 * (rank + 1));
  }
  test::on_each_rank(size, [&](std::size_t rank) {
    ranks[rank]->wait(ranks[rank]->start_scattered_sum(values[rank], nullptr));
    ranks[rank]->wait(ranks[rank]->start_gather(std::as_writable_bytes(std::span(values[rank])), nullptr));
  });
  CHECK(std::ranges::count(values, expected) == std::ssize(values));
}

TEST_CASE("a gather that all ranks come to is finished on all, even after a stop") {
  const std::stop_source stop;
  const auto ranks = test::form_group(3, {.stop = stop.get_token()});
  stop.request_stop();
  std::vector<std::size_t> sizes(3);
  test::on_each_rank(3, [&](std::size_t rank) { sizes[rank] = ranks[rank]->gather("own").size(); });
  CHECK(sizes == std::vector<std::size_t>{3, 3, 3});
}

TEST_CASE("a gather gives each rank's bytes in the order of the ranks") {
  const auto ranks = test::form_group(3);
  std::vector<std::vector<std::string>> got(3);
  test::on_each_rank(3, [&](std::size_t rank) { got[rank] = ranks[rank]->gather(fmt::format("rank {}", rank)); });
  for (const auto& all : got) CHECK(all == std::vector<std::string>{"rank 0", "rank 1", "rank 2"});
}

TEST_CASE("a sum that a rank never joins ends at the deadline or on a stop, and is never taken for done") {
  const auto values = std::make_shared<std::vector<float>>(GENERATE(4, 1 << 20), 1);
  const std::stop_source stop;
  const auto ranks = test::form_group(2, {.deadline_seconds = 2, .stop = stop.get_token()});
  const auto ticket = ranks[0]->start_sum(*values, values);
  SECTION("deadline") { CHECK_THROWS_AS(ranks[0]->wait(ticket), PeerError); }
  SECTION("stop") {
    stop.request_stop();
    CHECK_THROWS_AS(ranks[0]->wait(ticket), Halted);
  }
  CHECK_THROWS(ranks[0]->gather("more"));
}
