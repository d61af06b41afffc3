#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_all.hpp>

#include "support/forests.hpp"
#include "support/specs.hpp"
#include <troupe/models/heads/vocabulary.hpp>

using namespace troupe;
using test::random_int;
using Tokens = std::vector<std::int32_t>;

namespace {

Tokens random_tokens(std::int64_t count, std::int64_t vocabulary) {
  const auto drawn = at::randint(vocabulary, {count}, at::kInt);
  return {drawn.const_data_ptr<std::int32_t>(), drawn.const_data_ptr<std::int32_t>() + count};
}

Tokens path_to(const Forest& forest, int segment) {
  Tokens path;
  for (; segment != no_parent; segment = forest.segments()[segment].parent) {
    const Segment& own = forest.segments()[segment];
    path.insert(path.begin(), forest.tokens().begin() + own.first_row, forest.tokens().begin() + own.end_row());
  }
  return path;
}

GradientSums zero_gradients(const ModelSpec& spec) {
  GradientSums sums;
  for (const ParameterSpec& parameter : spec.parameters) sums.push_back(at::zeros(parameter.shape));
  return sums;
}

/// Returns the log-probs, and adds the gradient of their sum under these weights.
at::Tensor score(const Parameters& parameters, const Forest& forest, const Targets& targets, const at::Tensor& weights,
                 const PassOptions& options) {
  const RowLoss loss = [&](std::int64_t first, const TokenScores& rows) {
    return rows.logprob.mul(weights.narrow(0, first, rows.logprob.size(0))).sum();
  };
  return score_tokens(parameters, forest, targets, {.loss = loss}, options).logprob;
}

}  // namespace

TEST_CASE("any forest gives the log-probs and the gradients of its paths taken alone") {
  const char* family = GENERATE("llama", "gpt2", "qwen3_5_text", "gemma3_text");
  const int seed = GENERATE(range(0, 12));
  CAPTURE(family, seed);
  at::manual_seed(seed);
  const ModelSpec spec = test::small_spec(family, seed % 2 == 0, {{"n_positions", 1024}});
  Parameters parameters(spec);
  for (std::size_t i = 0; i < spec.parameters.size(); ++i) {
    const ParameterSpec& parameter = spec.parameters[i];
    // Decay rates are low, so that a state reaches across several segments.
    const double mean = parameter.kind == ParameterSpec::Kind::scale      ? 1
                        : parameter.kind == ParameterSpec::Kind::log_rate ? -4
                                                                          : 0;
    parameters.set(i, at::randn(parameter.shape).mul(0.2).add(mean));
  }
  Forest forest;
  for (const Segment& segment : test::random_forest(8, {1, 2, 5, 63, 64, 70}))
    forest.add(segment.parent, random_tokens(segment.rows, spec.vocabulary));
  Targets targets;
  for (const std::int32_t token : random_tokens(forest.rows(), spec.vocabulary)) {
    targets.rows.push_back(std::ssize(targets.rows));
    targets.tokens.push_back(token);
  }
  const auto weights = at::randn({forest.rows()});
  const GradientSums together = zero_gradients(spec), apart = zero_gradients(spec);
  const auto coin = [] { return random_int(0, 2) == 0; };
  const auto logprobs = score(parameters, forest, targets, weights,
                              {.gradients = &together, .recompute = {coin(), coin(), coin(), coin()}});

  for (int i = 0; i < std::ssize(forest.segments()); ++i) {
    const auto& [parent, first_row, rows, position] = forest.segments()[i];
    Forest path;
    path.add(no_parent, path_to(forest, i));
    Targets own;
    for (std::int64_t row = 0; row < rows; ++row) {
      own.rows.push_back(position + row);
      own.tokens.push_back(targets.tokens[first_row + row]);
    }
    const auto alone = score(parameters, path, own, weights.narrow(0, first_row, rows), {.gradients = &apart});
    CHECK(alone.sub(logprobs.narrow(0, first_row, rows)).abs().max().item<double>() < 2e-5);
  }
  for (std::size_t i = 0; i < apart.size(); ++i) {
    CAPTURE(i);
    CHECK(together[i].sub(apart[i]).abs().max().item<double>() < 1e-4 * (0.1 + apart[i].abs().max().item<double>()));
  }
}

TEST_CASE("sequences that begin alike share their rows, and each stays a path of the forest") {
  for (int seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    at::manual_seed(seed);
    Forest forest;
    std::vector<Tokens> sequences{random_tokens(60, 3)};
    std::map<std::int64_t, Tokens> by_last_row;
    for (int i = 0; i < 12; ++i) {
      Tokens sequence = sequences[random_int(0, std::ssize(sequences) - 1)];
      sequence.resize(random_int(1, std::ssize(sequence)));
      const std::int64_t repeated = i == 0 ? 0 : std::ssize(sequence);
      for (const std::int32_t token : random_tokens(20 * random_int(0, 2), 3)) sequence.push_back(token);
      const std::int64_t before = forest.rows(), shared = forest.shared_tokens(sequence);
      const int end = forest.add_sequence(sequence);
      CHECK(forest.rows() - before == std::ssize(sequence) - shared);
      if (i == 1 && sequences.size() == 1) CHECK(shared > repeated - 16);
      by_last_row[forest.segments()[end].end_row() - 1] = sequence;
      if (i == 0) sequences.clear();
      sequences.push_back(sequence);
    }
    std::int64_t rows = 0;
    for (int i = 0; i < std::ssize(forest.segments()); ++i) {
      const Segment& segment = forest.segments()[i];
      REQUIRE((segment.parent < i && segment.rows > 0 && segment.first_row == std::exchange(rows, segment.end_row())));
      const Tokens path = path_to(forest, i);
      CHECK(std::ssize(path) == segment.position + segment.rows);
      if (const auto ending = by_last_row.extract(rows - 1)) CHECK(ending.mapped() == path);
    }
    CHECK(by_last_row.empty());
  }
}
