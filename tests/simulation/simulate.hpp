#pragma once

#include <cstdint>

#include <troupe/engine/config/run_config.hpp>

namespace troupe::simulation {

struct Scenario {
  /// This seed decides the timing and the faults.
  std::uint64_t seed = 0;
  /// The config has been through completed(). Its seed decides the samples.
  RunConfig config;
  std::int64_t rows = 1, held_out_rows = 0;
  /// Lengths are log-normal, up to rollout.max_new_tokens.
  double median_tokens = 3, length_sigma = 0.8;
  /// These are the times for a step of a sampler, a token on one trainer, a bucket, and a checkpoint.
  double decode_seconds = 0.1, train_seconds = 0.01, bucket_seconds = 0.01, write_seconds = 1;
  /// A source, a stage or a listener takes so long for a call.
  double call_seconds = 0.01;
  /// A scheduler has started the workers, and not process 0.
  bool scheduled = false;
  /// The faults strike within the first `faulty_seconds`, when messages are unreliable too.
  std::int64_t faults = 0;
  double faulty_seconds = 0;
  /// Whether the reward never returns for some groups during `faulty_seconds`.
  bool loses_groups = false;
  /// If this is above 0, an agent plays the samples as episodes.
  std::int64_t episodes_at_once = 0;
};

struct Result {
  /// The weights depend on every token that was trained, and on the order.
  std::uint64_t weights = 0;
  double seconds = 0;
  std::int64_t jobs = 0, lost_samplers = 0, lost_others = 0, trainer_restarts = 0, refusals = 0, reroutes = 0,
               steps_back = 0;
  /// These are the time, the trainers' summed time at work, and the tokens, without the steps in which the pipeline
  /// fills and runs dry.
  double steady_seconds = 0, trainer_seconds = 0;
  std::int64_t steady_tokens = 0;
};

/// Returns a small job with settings and faults of every kind.
Scenario scenario_of(std::uint64_t seed);

/// Runs the scenario to its end, and like a scheduler starts the job again whenever a fault has ended it. Throws if an
/// invariant is broken, if a job stalls, or if one that starts after the faults does not finish. The invariants are
/// the staleness bound, that each prompt is trained once, that no version is torn or comes from lost steps, and that
/// queues are bounded.
Result simulate(const Scenario& scenario);

}  // namespace troupe::simulation
