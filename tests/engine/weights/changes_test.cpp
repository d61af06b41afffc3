#include <random>

#include <catch2/catch_test_macros.hpp>

#include <troupe/engine/weights/changes.hpp>

namespace troupe::test {

TEST_CASE("changes lead from any bytes to any others, however far apart they lie") {
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    std::vector<std::uint16_t> before(1 + random() % (seed % 3 == 0 ? 300'000 : 40), 7), now = before;
    const std::size_t count = random() % (seed % 2 == 0 ? 3 : 50);
    for (std::size_t i = 0; i < count; ++i) now[random() % now.size()] = static_cast<std::uint16_t>(random());
    const std::vector<Change> changes =
        changes_between(std::as_bytes(std::span(before)), std::as_bytes(std::span(now)));
    REQUIRE(changes.size() <= count + now.size() / UINT16_MAX);
    for (int times = 0; times < 2; ++times) {
      apply_changes(changes, std::as_writable_bytes(std::span(before)));
      REQUIRE(std::ranges::equal(before, now));
    }
  }
}

TEST_CASE("a change past the end writes nothing") {
  std::vector<std::uint16_t> words(3);
  apply_changes(std::vector<Change>{{1, 5}, {0, 6}}, std::as_writable_bytes(std::span(words).first(2)));
  CHECK(words == std::vector<std::uint16_t>{0, 5, 0});
}

}  // namespace troupe::test
