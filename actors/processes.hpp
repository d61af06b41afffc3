#pragma once

#include <troupe/actors/role.hpp>
#include <troupe/engine/config/own_parts.hpp>

namespace troupe {

/// Lets a job start this program again as its workers. Make it first thing in main().
class Processes {
 public:
  /// In a process that a job has started, this does that work and ends the process. Trainers use `loss`, as
  /// Topology::loss describes. The loss must not depend on the program's arguments or environment, which such a process
  /// does not get. Rewards, tools, advantages and listeners stay in the first process.
  Processes(int argc, const char* const* argv, LossFunction loss = {});
  /// Lets the processes that a job starts run these `roles` too. Their functions must not depend on the program's
  /// arguments or environment.
  Processes(int argc, const char* const* argv, std::vector<Role> roles, LossFunction loss = {});

 private:
  friend class Topology;

  std::vector<Role> roles_;
  LossFunction loss_;
};

}  // namespace troupe
