#include <algorithm>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include <troupe/engine/episodes/episode.hpp>
#include <troupe/engine/trajectory/packer.hpp>
#include <troupe/engine/trajectory/tree.hpp>

using namespace troupe;
using Tokens = std::vector<std::int32_t>;

namespace {

/// Returns the tokens of the path that ends at this row.
Tokens path_of(const Forest& forest, std::int64_t row) {
  const auto& segments = forest.segments();
  auto index =
      static_cast<int>(std::ranges::upper_bound(segments, row, {}, &Segment::first_row) - segments.begin()) - 1;
  Tokens path;
  for (std::int64_t end = row + 1; index != no_parent;) {
    path.insert(path.begin(), forest.tokens().begin() + segments[index].first_row, forest.tokens().begin() + end);
    index = segments[index].parent;
    if (index != no_parent) end = segments[index].end_row();
  }
  return path;
}

/// Its turns go on from, or leave, earlier ones at random. `trained` gets each sampled token with all that precedes it.
Trajectory random_episode(std::mt19937& random, const Tokens& opening, std::vector<Tokens>& trained) {
  const auto extended = [&](Tokens tokens, std::size_t count) {
    while (count-- > 0) tokens.push_back(static_cast<std::int32_t>(random() % 3));
    return tokens;
  };
  Episode episode;
  std::vector<Tokens> known{opening};
  for (auto turns = 1 + random() % 10; turns > 0; --turns) {
    Tokens prompt = known[random() % known.size()];
    if (random() % 3 == 0) prompt.resize(random() % (prompt.size() + 1));
    prompt = extended(prompt, prompt.empty() ? 1 : random() % 2 * 20);
    const Tokens said = extended({}, 1 + random() % 20);
    const std::int64_t turn = episode.begin_turn(prompt);
    episode.end_turn(turn, {said, std::vector<float>(said.size()), std::vector<std::int64_t>(said.size())});
    REQUIRE(episode.prompt_of(turn) == prompt);
    known.push_back(episode.ids_of(turn));
    if (turn > 0 && random() % 5 == 0) episode.drop(turn);
    for (const std::int32_t token : episode.is_dropped(turn) ? Tokens() : said) {
      prompt.push_back(token);
      trained.push_back(prompt);
    }
  }
  return episode.trajectory();
}

TEST_CASE("episodes whose prompts took other routes keep the whole prompt, and each trains on its own routes") {
  using Routes = std::vector<std::uint16_t>;
  Group group;
  for (const std::uint16_t expert : {3, 4}) {
    Episode episode;
    const std::int64_t first = episode.begin_turn(Tokens{1, 2});
    episode.end_turn(first, {.tokens = {5, 6}, .logprobs = {0, 0}, .versions = {0, 0}, .routes = {7, no_expert}},
                     Routes{0, expert});
    const std::int64_t second = episode.begin_turn(Tokens{1, 2, 5, 6, 8});
    REQUIRE(episode.unrouted(second) == 2);
    episode.end_turn(second, {.tokens = {9}, .logprobs = {0}, .versions = {0}, .routes = {no_expert}}, Routes{1, 2});
    group.samples.push_back(episode.trajectory());
  }
  share_prompt(group);
  CHECK(group.task.prompt == Tokens{1, 2});
  const MicroBatch batch = pack({group}, 100).front();
  CHECK(std::ranges::equal(batch.forest.routes(), Routes{0, 3, 7, 1, 2, 0, 4, 7, 1, 2}));
}

}  // namespace

TEST_CASE("each sampled token of any episodes is trained once, in its context and in order, however they are packed") {
  std::int64_t pieces = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::vector<Tokens> expected, packed;
    Group group;
    const Tokens opening(random() % 40, 1);
    for (int i = 0; i < 3; ++i) group.samples.push_back(random_episode(random, opening, expected));
    share_prompt(group);
    const auto longest = static_cast<std::int64_t>(std::ranges::max(expected, {}, &Tokens::size).size());
    const std::int64_t limit = 1 + static_cast<std::int64_t>(random() % 300);
    for (const MicroBatch& batch : pack({group}, limit)) {
      REQUIRE(batch.forest.rows() <= std::max(limit, longest));
      pieces += batch.is_piece() ? 1 : 0;
      for (std::size_t i = 0; i < batch.targets.rows.size(); ++i)
        packed.emplace_back(path_of(batch.forest, batch.targets.rows[i]))
            .push_back(static_cast<std::int32_t>(batch.targets.tokens[i]));
    }
    REQUIRE(packed == expected);
  }
  CHECK(pieces > 100);
}

TEST_CASE("what episodes share beyond their prompt has one set of rows") {
  Group group;
  for (std::int32_t sample = 0; sample < 8; ++sample) {
    Episode episode;
    for (const std::int32_t agent : {1, 2})
      episode.end_turn(episode.begin_turn(Tokens(100, agent)), {{10 + sample, 0}, {0, 0}, {0, 0}});
    group.samples.push_back(episode.trajectory());
  }
  share_prompt(group);
  CHECK(group.task.prompt.empty());
  CHECK(pack({group}, 4096).at(0).forest.rows() == std::int64_t{2} * (100 + 8));
}
