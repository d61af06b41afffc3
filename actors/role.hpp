#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <troupe/actors/control.hpp>
#include <troupe/engine/config/composition.hpp>
#include <troupe/engine/stages/stage_model.hpp>
#include <troupe/engine/trajectory/source.hpp>

namespace caf {
class actor_system;
}

namespace troupe {

/// What a role's code knows of the worker that runs it.
struct Worker {
  std::string role;
  std::int64_t rank = 0, count = 1;
  /// This is the number of rows in the run's training data.
  std::int64_t rows = 0;
  /// This is run.seed.
  std::int64_t seed = 0;
  /// The device is "cpu", or a GPU such as "cuda:1".
  std::string device;
  /// The model is null unless the role has a model.
  StageModel* model = nullptr;
  /// This is the job's actor system in the worker's process.
  caf::actor_system* system = nullptr;
};

using SourceFactory = std::function<std::unique_ptr<Source>(const Worker& worker)>;
/// A stage function gets each group once it has its rewards, held-out ones too. It may change a sample's reward, add to
/// its details, fill its columns and mask tokens, or drop the group. After a restart it may get a group again.
using StageFunction = std::function<void(Group& group, const Worker& worker)>;
/// A listener's function gets the line of each step and of each held-out pass.
using RoleFunction = std::function<void(const RunEvent& line, const Control& control, const Worker& worker)>;

/// A role that a program adds to a job. It has exactly one of `source`, `stage` and `listener`. Each worker has a
/// thread and a copy of that function of its own.
///
/// A worker is replaced, within cluster.max_restarts, if its process is lost, if it misses its deadline, or if it
/// throws. Only a troupe::Error ends the run at once.
struct Role {
  std::string name;
  SourceFactory source;
  StageFunction stage;
  RoleFunction listener;

  std::int64_t count = 1;
  Location location;
  /// A worker that has a call and answers none for this long counts as lost.
  double deadline_seconds = 600;

  /// A stage may name a language model or a sequence classifier, as a folder or a name on the hub. The loader sends it.
  std::string model;
  /// A stage gets only the groups of these data sources, or all groups if the list is empty.
  std::vector<std::string> data_sources;
  /// A stage that sets rewards, or a source whose finished samples have them, says so here. The run then needs no
  /// other reward.
  bool gives_rewards = false;
};

/// Makes a source of a function from an index to its pick, which then has no state.
SourceFactory source_of(std::function<Pick(std::int64_t index, const Worker& worker)> function);

}  // namespace troupe
