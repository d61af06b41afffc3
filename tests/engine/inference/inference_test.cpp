#include <catch2/catch_test_macros.hpp>

#include "support/models.hpp"
#include <troupe/engine/inference/inference.hpp>

using namespace troupe;

TEST_CASE("rows come back in their order, and scoring a sample gives the log-probs that it was drawn with") {
  Model model = test::tiny_model();
  model.weights = random_weights(model.spec, 0);
  RunConfig config = test::tiny_run();
  config.rollout.max_sequences = 3;
  config.algorithm.group_size = 2;
  config = completed(config);
  std::vector<Row> rows(40);
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i].prompt = std::to_string(i * i) + '=';

  constexpr double temperature = 0.7;
  std::vector<Trajectory> samples;
  generate(model, rows, config, at::kCPU, temperature, [&](const Group& group) {
    REQUIRE(group.task.row == std::ssize(samples));
    samples.push_back(group.samples.at(1));
  });
  REQUIRE(samples.size() == rows.size());

  for (std::size_t i = 0; i < rows.size(); ++i) rows[i].answer = model.tokenizer.decode(samples[i].tokens, false);
  auto sample = samples.begin();
  score_texts(model, rows, config, at::kCPU, temperature, [&](const ScoredText& text) {
    REQUIRE(text.completion_ids == sample->tokens);
    CHECK(at::allclose(at::tensor(text.logprobs), at::tensor(sample->logprobs), 0, 1e-4));
    ++sample;
  });
  CHECK(sample == samples.end());
}
