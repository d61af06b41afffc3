#include <atomic>
#include <random>

#include <catch2/matchers/catch_matchers_string.hpp>

#include "support/files.hpp"
#include "support/refusals.hpp"
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/sources/survey.hpp>

using namespace troupe;
using Catch::Matchers::ContainsSubstring;

namespace {

Json conversation(const std::string& role, std::size_t bytes) {
  return Json::array({{{"role", role}, {"content", std::string(bytes, 'x')}}});
}

/// More rows than are tokenized at the start, and more bytes than stay in memory.
RowStore many_rows(const test::TempDir& dir, const std::function<Json(std::size_t row)>& prompt_of) {
  RowStore store(dir.path());
  for (std::size_t row = 0; row < 20'000; ++row) {
    store.add(RowStore::Packed({prompt_of(row), std::to_string(row), fmt::format("line {}", row + 1)}));
  }
  return store;
}

/// A template of 10 tokens, and these tokens for every 4 bytes.
Tokenize counting(std::atomic<std::int64_t>& calls, std::size_t tokens = 1) {
  return [&calls, tokens](const Row& row) {
    const Json& prompt = row.prompt;
    ++calls;
    if (prompt[0]["role"] != "user") throw InputError("{}: no such role", row.where);
    return Prompt{.ids = std::vector<std::int32_t>(10 + prompt[0]["content"].get<std::string>().size() * tokens / 4),
                  .answer = row.answer};
  };
}

}  // namespace

TEST_CASE(
    "data: the order is that of all rows without the long ones, whenever those are found and wherever it resumes") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::size_t> lengths(1 + random() % (seed % 20 == 0 ? 3000 : 12));
    for (std::size_t& length : lengths) length = 4 + random() % 3;
    lengths[random() % lengths.size()] = 5;
    const auto fresh = [&] {
      return Dataset(std::ssize(lengths), 5,
                     [&](std::int64_t row) { return Prompt{row, std::vector<std::int32_t>(lengths[row])}; });
    };
    std::vector<std::pair<std::int64_t, std::int64_t>> expected, got;
    for (std::int64_t epoch = 0; epoch < 3; ++epoch) {
      std::vector<std::size_t> rows = shuffled(lengths.size(), seed, epoch);
      if (seed % 3 == 0) std::ranges::sort(rows);
      for (const std::size_t row : rows) {
        if (lengths[row] <= 5) expected.emplace_back(epoch, row);
      }
    }
    while (got.size() < expected.size()) {
      const Dataset data = fresh();
      if (random() % 4 == 0) data.count_all();
      PromptOrder order(data, seed % 3 != 0, seed);
      for (auto left = 1 + random() % lengths.size(); left > 0 && got.size() < expected.size(); --left) {
        const auto [epoch, prompt] = order.at(std::ssize(got));
        got.emplace_back(epoch, prompt.row);
        REQUIRE((epoch == 0 || data.skipped() == std::ranges::count(lengths, 6)));
      }
    }
    REQUIRE(got == expected);
  }
}

TEST_CASE("data: large data is counted by its bytes where they prove enough, and else when its turn comes") {
  const test::TempDir dir;
  std::atomic<std::int64_t> calls = 0;
  const auto few_long = [](std::size_t row) { return conversation("user", row % 100 == 0 ? 8000 : 800); };
  const Dataset sure = survey(many_rows(dir, few_long), counting(calls), 1000);
  CHECK((sure.uncounted() == 0 && sure.skipped() == 200 && calls < 1300));
  for (const std::size_t row : {1, 9'999, 19'999}) CHECK(sure.prompt(row).answer == std::to_string(row));

  calls = 0;
  const auto near_the_limit = [](std::size_t row) { return conversation("user", 4 * (199 + row % 3)); };
  const Dataset open = survey(many_rows(dir, near_the_limit), counting(calls), 210);
  CHECK((open.uncounted() > 18'000 && open.longest() == 210 && calls < 1100));
  CHECK(std::abs(open.estimate.share_too_long - 1.0 / 3) < 0.06);
  open.count_all();
  CHECK(open.skipped() == 6666);

  // A template that writes a message twice.
  const Dataset doubled = survey(many_rows(dir, near_the_limit), counting(calls, 8), 1610);
  doubled.count_all();
  CHECK(doubled.skipped() == 6666);
  CHECK(survey(many_rows(dir, near_the_limit), counting(calls), 100).size() == 0);
}

TEST_CASE("data: one row among many that the template refuses is named at the start") {
  const test::TempDir dir;
  std::atomic<std::int64_t> calls = 0;
  const auto one_odd = [](std::size_t row) { return conversation(row == 12'345 ? "human" : "user", 800); };
  CHECK_THAT(test::refusal([&] { survey(many_rows(dir, one_odd), counting(calls), 1000); }),
             ContainsSubstring("line 12346: no such role"));
}
