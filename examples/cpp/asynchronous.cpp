// A fully asynchronous job in six processes: this one, two trainers and three rollout workers. With cluster.hosts in
// the run file they start there, through ssh.
// Usage: example_asynchronous examples/offline.json [KEY=VALUE...]

#include <exception>
#include <iostream>

#include <troupe/actors/topology.hpp>

int main(int argc, char** argv) try {
  // The job starts this program again for each worker, which gets no further than this line.
  const troupe::Processes processes(argc, argv);

  if (argc < 2) throw std::invalid_argument("give a run file");
  troupe::RunConfig config = troupe::read_run_file(argv[1], {argv + 2, argv + argc});
  config.sync.max_staleness = 2;
  config.sync.partial_rollout = true;

  troupe::Topology job(config);
  job.trainers(2).rollout_workers(3).processes(processes);
  const troupe::RunResult result = job.show_progress().stop_on_signals().run();
  std::cout << "reached step " << result.step << '\n';
  return result.signal == 0 ? 0 : 128 + result.signal;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
