// A stage that is a typed CAF actor in a process of its own. It takes something from the advantage of each token that
// repeats the one before. Kill that process while the job runs: another takes its place, and no group is lost.
// Usage: example_stage_actor examples/offline.json rollout.max_new_tokens=8 [KEY=VALUE...]

#include <exception>
#include <iostream>

#include <caf/actor_system.hpp>
#include <caf/typed_event_based_actor.hpp>

#include <troupe/actors/topology.hpp>
#include <troupe/actors/typed_roles.hpp>

namespace {

troupe::StageActor::behavior_type repeat_penalty(float penalty) {
  return {[penalty](troupe::Group& group) {
    for (troupe::Trajectory& sample : group.samples) {
      sample.token_advantages.resize(sample.tokens.size());
      for (std::size_t i = 1; i < sample.tokens.size(); ++i) {
        if (sample.tokens[i] == sample.tokens[i - 1]) sample.token_advantages[i] -= penalty;
      }
    }
    return std::move(group);
  }};
}

}  // namespace

int main(int argc, char** argv) try {
  const auto spawn = [](const troupe::Worker& worker) {
    return worker.system->spawn<caf::detached>(repeat_penalty, 0.5F);
  };
  const troupe::Role repeats{.name = "repeats", .stage = troupe::stage_actor(spawn)};
  const troupe::Processes processes(argc, argv, {repeats});

  if (argc < 2) throw std::invalid_argument("give a run file");
  troupe::Topology job(troupe::read_run_file(argv[1], {argv + 2, argv + argc}));
  job.add(repeats).processes(processes);
  // Only the stage needs a process here.
  job.place("trainer", {.where = troupe::Location::Where::this_process});
  job.place("rollout", {.where = troupe::Location::Where::this_process});
  std::cout << job.check() << '\n';

  const troupe::RunResult result = job.show_progress().stop_on_signals().run();
  std::cout << "reached step " << result.step << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
