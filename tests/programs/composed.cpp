// A job of several processes with a loss of its own, which adds a rollout worker after its first step.
// Usage: test_composed RUN.json

#include <exception>
#include <iostream>

#include <ATen/core/Tensor.h>

#include <troupe/actors/topology.hpp>

int main(int argc, char** argv) try {
  const troupe::Processes processes(argc, argv,
                                    [](const troupe::TrainedTokens& tokens) { return tokens.logprobs.mul(0).add(7); });
  troupe::Topology job(troupe::read_run_file(argv[1]));
  job.listen([](const troupe::RunEvent& event, const troupe::Control& control) {
    if (event.name == "step" && event.step == 1) control.add_rollout_worker();
    if (event.name == "first_token" && event.json.find(R"("rank":1)") != std::string::npos) control.stop();
  });
  job.trainers(2).processes(processes).run();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
