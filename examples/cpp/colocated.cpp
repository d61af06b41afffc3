// Trainer and sampler take turns on one device, and each moves its tensors out of the other's way: from a GPU to the
// host's memory, or on a CPU to files.
// Usage: example_colocated examples/offline.json [KEY=VALUE...]

#include <exception>
#include <iostream>

#include <troupe/actors/topology.hpp>

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("give a run file");
  troupe::RunConfig config = troupe::read_run_file(argv[1], {argv + 2, argv + argc});
  config.trainer.offload = {"parameters", "optimizer"};
  config.rollout.offload = {"parameters", "kv_cache"};

  int offloads = 0;
  const auto count = [&](const troupe::RunEvent& event, const troupe::Control&) {
    if (event.name == "offloaded") ++offloads;
  };
  const troupe::RunResult result = troupe::Topology(config).colocate().listen(count).show_progress().run();
  std::cout << offloads << " offloads in " << result.step << " steps\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
