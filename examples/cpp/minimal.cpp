// The smallest on-policy job: a tiny model learns to answer with the largest digit of its prompt.
// Usage: example_minimal examples/tiny-model RUN_FOLDER

#include <exception>
#include <iostream>

#include <troupe/actors/topology.hpp>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("give a model's folder and a run folder");
  troupe::RunConfig config;
  config.model.path = argv[1];
  config.model.random_weights = true;
  config.data.task = "largest_digit";
  config.rollout.max_new_tokens = 1;
  config.trainer.prompts_per_step = 32;
  config.trainer.learning_rate = 1e-3;
  config.sync.max_staleness = 0;
  config.run.dir = argv[2];

  const troupe::RunResult result = troupe::Topology(config).show_progress().run();
  std::cout << result.final_model.string() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
