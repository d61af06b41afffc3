#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <troupe/engine/trajectory/group.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

struct RunConfig;

/// Looks at the last few lines of metrics.jsonl for signs that a run will not learn.
class Health {
 public:
  /// `config` must outlive it.
  explicit Health(const RunConfig& config, bool has_reward = true) : config_(config), has_reward_(has_reward) {}

  /// Returns the warnings that are new, each with a mend. It judges five steps together, or at the run's last step as
  /// many as there are.
  std::vector<std::string> step(const Json& metrics, bool is_last = false);
  /// Returns the warnings that are new after a pass over the held-out prompts.
  std::vector<std::string> held_out(std::span<const Group> groups);

 private:
  /// Each returns a warning, which is empty if all is well.
  std::string cut_off() const;
  std::string equal_rewards() const;
  std::string collapse() const;
  std::string disagreement() const;
  std::string drift() const;
  std::string unscored() const;
  std::string clipping() const;

  /// Returns the mean over the steps that have the figure, or NaN if none has.
  double mean(const std::string& key) const;

  const RunConfig& config_;
  bool has_reward_;
  std::deque<Json> window_;
  std::optional<double> first_entropy_, first_reward_;
  std::set<int> given_;
  bool has_seen_held_out_ = false, has_seen_gaps_ = false;
};

}  // namespace troupe
