#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "simulate.hpp"
#include "world.hpp"
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/sources/picks.hpp>
#include <troupe/engine/sources/prompts.hpp>
#include <troupe/engine/trajectory/position.hpp>
#include <troupe/engine/trajectory/records.hpp>

namespace troupe::simulation {

/// This number stands for the tensors of one version.
using Weights = std::uint64_t;

struct StoredCheckpoint {
  CheckpointState state;
  /// This holds the older versions, and the version of the state.
  std::map<std::int64_t, Weights> weights;
};

/// What outlives a job: the run folder, and the truth that the invariants are checked against.
class Run {
 public:
  /// `own` must outlive this object.
  explicit Run(const Scenario& own);

  /// Returns a sample's token. The token and the sample's length depend only on the arguments and the run's settings.
  static std::int32_t token(Weights weights, const Task& task, std::size_t sample, std::size_t position);
  /// Returns a token of an episode's call. All but its last bit tell which weights drew it.
  static std::int32_t call_token(Weights weights, std::int64_t seed, std::size_t position);
  std::size_t length(const Task& task, std::size_t sample) const;

  static Weights weights_of(const RoleSpec& stage) { return stage.name.size() + 1000; }
  std::optional<PickReader> pick_reader() const;

  /// Goes back to the last checkpoint. The versions after it are lost.
  StoredCheckpoint rewind();
  void log(const StepRecord& record);
  void log(const HeldOutRecord& record);
  std::int64_t validated_step() const { return validated_.empty() ? -1 : *validated_.rbegin(); }
  /// Notes a version that the trainers have made. Each trainer calls it.
  void made(std::int64_t version, Weights weights);
  void check(std::int64_t version, Weights weights) const;
  /// Checks that the group's tokens come from whole versions that are not lost, within the staleness bound.
  void check(const Group& group) const;
  void check_logs();
  /// Counts time at work, unless the pipeline is still filling or is running dry.
  void account(double Result::* figure, double seconds);

  std::size_t max_prompts_in_flight() const;
  std::size_t max_pending() const;

  const Scenario& scenario;
  const RunConfig& config;
  RoleTable roles;
  Dataset train, held_out;
  std::optional<StoredCheckpoint> checkpoint;
  Result result;
  /// Whether a failure has ended a coordinator. Only that may cost a version its score.
  bool has_failed = false;
  /// This is the newest step that a listener has had a line of.
  std::int64_t last_heard = -1;
  World world;

 private:
  bool is_steady() const;
  void check_stages(const Group& group) const;

  std::map<std::int64_t, Weights> history_{{0, 1}};
  /// This holds the epoch and row of each step's prompts.
  std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>> steps_;
  std::set<std::int64_t> validated_;
  std::int64_t last_step_;
  std::size_t workers_;
};

}  // namespace troupe::simulation
