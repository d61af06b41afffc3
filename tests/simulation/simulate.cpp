#include "simulate.hpp"

#include "job.hpp"
#include <troupe/engine/config/run_file.hpp>

namespace troupe::simulation {
namespace {

/// Half of the jobs get another algorithm, or further roles.
void compose(RunConfig& config, World& dice) {
  if (dice.chance(0.5)) return;
  const auto add = [&](const char* name, RoleKind kind, std::int64_t count) {
    const auto where = dice.chance(0.5) ? Location::Where::this_process : Location::Where::own_processes;
    config.composition.roles.push_back({name, kind, count, {where}, /*deadline_seconds=*/dice.chance(0.5) ? 60. : 600});
  };
  if (dice.chance(0.4)) {
    add("curriculum", RoleKind::source, 1);
    config.trainer.epochs.reset();
    config.trainer.steps = dice.pick(4, 12);
  }
  if (dice.chance(0.4)) add("shaper", RoleKind::stage, dice.pick(1, 3));
  if (dice.chance(0.3)) add("watcher", RoleKind::listener, dice.pick(1, 2));
  if (dice.chance(0.25)) {
    config.algorithm = RunConfig().algorithm;
    config.algorithm.name = "sft";
    return;
  }

  if (dice.chance(0.3)) config.algorithm.name = "ppo";
  if (dice.chance(0.5)) {
    config.teacher.path = "stand-in";
    config.teacher.workers = dice.pick(1, 3);
  }
  if (dice.chance(0.3)) {
    config.reward.type = "model";
    config.reward.path = "stand-in";
  }
}

}  // namespace

Scenario scenario_of(std::uint64_t seed) {
  World dice(~seed);
  Scenario scenario{.seed = seed, .rows = dice.pick(1, 12), .held_out_rows = dice.pick(0, 3)};
  RunConfig& config = scenario.config;
  config.model = {"stand-in", "cpu", "auto"};
  config.data.task = "pick_word";
  config.run.dir = "nowhere";
  config.run.seed = dice.pick(0, 1000);
  config.run.deterministic = dice.chance(0.5);
  config.run.stall_seconds = 300;
  config.algorithm.group_size = dice.pick(1, 3);
  config.rollout.workers = dice.pick(1, 5);
  config.rollout.max_new_tokens = 20;
  config.rollout.max_sequences = dice.pick(1, 8);
  if (dice.chance(0.3)) config.rollout.deadline_seconds = 60;
  config.trainer.prompts_per_step = dice.pick(1, 4);
  config.trainer.epochs = 1 + dice.pick(4, 12) * config.trainer.prompts_per_step / scenario.rows;
  config.trainer.ranks = dice.pick(1, 3);
  config.trainer.shard = dice.chance(0.3) ? "optimizer" : "none";
  config.trainer.micro_batch_tokens = 8;
  config.sync.every_steps = dice.pick(1, 3);
  config.sync.max_staleness = config.sync.every_steps - 1 + dice.pick(0, 3);
  config.sync.partial_rollout = dice.chance(0.5);
  config.rollout.update_in_place = dice.chance(0.3);
  config.checkpoint.every_steps = dice.pick(0, 4);
  config.cluster.colocate = dice.chance(0.1);
  config.cluster.timeout_seconds = 5;
  config.cluster.join_seconds = 60;
  config.cluster.max_restarts = dice.chance(0.8) ? 100 : dice.pick(0, 2);
  config.validation.every_steps = dice.pick(0, 4);
  config.validation.keep_best = dice.chance(0.5);
  config.algorithm.dynamic_sampling = config.algorithm.group_size > 1 && dice.chance(0.4);
  compose(config, dice);
  // Only its way of publishing versions is of interest, which has to hold under faults too.
  config.cluster.is_one_process = dice.chance(0.2);
  config = completed(config);
  scenario.decode_seconds = dice.uniform(0.02, 0.3);
  scenario.train_seconds = dice.uniform(0.002, 0.1);
  scenario.bucket_seconds = dice.uniform(0.001, 0.2);
  scenario.write_seconds = dice.uniform(0.1, 5);
  scenario.call_seconds = dice.uniform(0.001, 0.5);
  scenario.scheduled = dice.chance(0.3);
  scenario.faults = dice.pick(1, 12);
  scenario.faulty_seconds = dice.uniform(5, 40);
  scenario.loses_groups = dice.chance(0.4);
  if (config.algorithm.name != "sft" && dice.chance(0.3)) scenario.episodes_at_once = dice.pick(1, 12);
  // Episodes that are played one at a time can take longer than the short deadline even without a fault.
  if (scenario.episodes_at_once == 1 && config.rollout.deadline_seconds == 60) config.rollout.deadline_seconds = 180;
  return scenario;
}

Result simulate(const Scenario& scenario) {
  Run run(scenario);
  World& world = run.world;
  Job* job = nullptr;
  world.unreliable = scenario.faults > 0;
  world.after(scenario.faulty_seconds, [&] { world.unreliable = false; });
  for (std::int64_t i = 0; i < scenario.faults; ++i) {
    world.after(world.uniform(0, scenario.faulty_seconds), [&] { job->strike(); });
  }
  for (bool complete = false; !complete;) {
    const bool healed = world.now() >= scenario.faulty_seconds;
    job = &world.make<Job>(run);
    ++run.result.jobs;
    while (!job->outcome()) {
      world.step();
      require(world.pending() < run.max_pending(), "the messages in flight are bounded");
      require(world.now() < 1e5, "a job ends");
    }
    const Outcome outcome = job->outcome().value_or(Outcome());
    complete = outcome.complete;
    const std::string& reason = outcome.failure.reason;
    if (reason.starts_with("nothing moved") || (healed && !complete)) {
      throw std::logic_error("broken invariant: a job makes progress. It ended with: " + reason);
    }
  }
  run.check_logs();
  run.result.seconds = world.now();
  return run.result;
}

}  // namespace troupe::simulation
