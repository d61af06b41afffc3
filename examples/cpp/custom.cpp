// A reward, an advantage and a loss of your own.
// Usage: example_custom examples/offline.json [KEY=VALUE...]

#include <algorithm>
#include <exception>
#include <iostream>

#include <ATen/core/Tensor.h>

#include <troupe/actors/topology.hpp>

namespace {

/// 1 for the answer, and a little for any digit.
double reward(const troupe::Completion& completion) {
  if (completion.text == completion.answer) return 1;
  return completion.text.find_first_of("0123456789") == 0 ? 0.1 : 0;
}

/// The share of its group that a sample beats, less the share that beats it.
std::vector<double> by_rank(std::span<const double> rewards) {
  std::vector<double> advantages;
  for (const double own : rewards) {
    const auto below = std::ranges::count_if(rewards, [&](double other) { return other < own; });
    const auto above = std::ranges::count_if(rewards, [&](double other) { return other > own; });
    advantages.push_back(static_cast<double>(below - above) / static_cast<double>(rewards.size()));
  }
  return advantages;
}

/// A smooth gate on the ratio in place of a clip, and a bonus for entropy.
at::Tensor soft_gate(const troupe::TrainedTokens& tokens) {
  const at::Tensor ratio = tokens.logprobs.sub(tokens.sampled_logprobs).exp();
  const at::Tensor gate = ratio.sub(1).sigmoid().mul(4);
  return gate.mul(tokens.advantages).neg().sub(tokens.entropies.mul(0.01));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("give a run file");
  troupe::Topology job(troupe::read_run_file(argv[1], {argv + 2, argv + argc}));
  job.reward(reward).advantage(by_rank).loss(soft_gate);
  std::cout << job.show_progress().run().final_model.string() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
