#include <random>
#include <set>

#include <catch2/catch_test_macros.hpp>

#include <troupe/engine/trajectory/tree.hpp>

using namespace troupe;
using Tokens = std::vector<std::int32_t>;

TEST_CASE("a tree of contexts has one token for each distinct beginning, and finds the longest that it knows") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    Trajectory tree;
    std::set<Tokens> beginnings, leaves;
    for (int round = 0; round < 20; ++round) {
      Tokens context;
      std::int64_t known = 0;
      for (auto length = 1 + random() % 8; length > 0; --length) {
        leaves.erase(context);
        context.push_back(static_cast<std::int32_t>(random() % 3));
        if (beginnings.insert(context).second) {
          leaves.insert(context);
        } else {
          ++known;
        }
      }
      const TreeMatch match = match_path(tree, context);
      REQUIRE(match.tokens == known);
      REQUIRE(path_to(tree, match.last) == Tokens(context.begin(), context.begin() + known));
      REQUIRE(path_to(tree, add_context(tree, context, 0)) == context);
    }
    CHECK(tree.loss_mask == std::vector<std::uint8_t>(beginnings.size(), 0));
    CHECK(leaves_of(tree) == std::ssize(leaves));
  }
}
