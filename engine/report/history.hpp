#pragma once

#include <map>
#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/monitor/timeline.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

/// A figure by step.
using Curve = std::vector<std::pair<double, double>>;

/// The lines of rollouts.jsonl for one prompt, without their tokens.
using LoggedGroup = std::vector<Json>;

/// What a run folder tells of its run, so far.
struct History {
  std::string name;
  RunConfig config;
  /// This holds each number of metrics.jsonl by its name, and some that follow from those: `validation` and the same
  /// with `_loss` and `_teacher_kl`, `completion_length`, and the shares `cut_off` and `equal_rewards`.
  std::map<std::string, Curve> curves;
  std::vector<double> tokens_by_staleness;
  std::vector<std::string> warnings;
  /// These are the first few losses, restarts and failures, and how many there were.
  std::vector<std::string> incidents;
  std::int64_t incident_count = 0;
  bool several_hosts = false;
  /// These are a few consecutive steps, and all spans that overlap them.
  std::vector<Span> steps, spans;
  std::vector<LoggedGroup> early, late;

  /// Returns the figure's curve, which is empty if the run has no such figure.
  const Curve& curve(const std::string& key) const;
  double total(const std::string& key) const;
  /// Returns the names of its teachers, its reward models and a program's own roles.
  std::vector<std::string> other_roles() const;
  /// Returns the keys of the reward's parts and of the figures that it logs, up to a dozen.
  std::vector<std::string> reward_figures() const;
  /// Returns a fraction of the run's time. `key` counts seconds.
  double share(const std::string& key) const;
};

/// Reads a run's history. Throws InputError unless `folder` is a run folder.
History read_history(const fs::path& folder);

}  // namespace troupe
