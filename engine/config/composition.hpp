#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// Where the workers of a role run.
struct Location {
  enum class Where : std::uint8_t {
    /// They have processes of their own if the job has a Processes that knows the role.
    automatic,
    this_process,
    own_processes,
  };

  Where where = Where::automatic;
  /// The workers are spread evenly over these hosts, through ssh. With none, a role that computes takes its turn among
  /// cluster.hosts, and any other stays on this host.
  std::vector<std::string> hosts;
  /// The workers of each host take these of its devices in turn. With none, they take the next that are free.
  std::vector<std::int64_t> devices;

  bool operator==(const Location&) const = default;

  TROUPE_WIRE(where, hosts, devices)
};

/// One row of a job's table of roles. It is internal.
struct RoleSpec {
  /// A `follower` is a further tensor-parallel rank of a sampler.
  enum class Kind : std::uint8_t { source, sampler, reward, stage, trainer, listener, follower };
  /// The kind of model that it takes.
  enum class Head : std::uint8_t { any, vocabulary, value };

  std::string name;
  Kind kind = Kind::stage;
  std::int64_t count = 1;
  Location location;
  /// A worker that answers nothing for this long counts as lost. It is 0 for a role that the deadline of its groups
  /// covers.
  double deadline_seconds = 0;

  /// The loader sends it this model, unless that is empty.
  std::string model, revision;
  Head head = Head::any;
  /// A stage takes the rows of `data_sources`, or all if there are none; but never those of `other_sources`.
  std::vector<std::string> data_sources, other_sources;
  bool gives_rewards = false;
  /// It is set for a teacher or a reward model of the run file. A teacher has its weight too.
  bool is_built_in = false;
  double weight = 1;

  TROUPE_WIRE(name, kind, count, location, deadline_seconds, model, revision, head, data_sources, other_sources,
              gives_rewards, is_built_in, weight)
};

/// What a Topology adds to a run file. It is internal.
struct Composition {
  struct Placed {
    std::string role;
    Location location;

    TROUPE_WIRE(role, location)
  };

  std::vector<RoleSpec> roles;
  /// These say where roles of the run file go.
  std::vector<Placed> placed;
  /// A function takes the place of the run file's reward.
  bool has_own_reward = false;

  bool has_stage() const { return std::ranges::count(roles, RoleSpec::Kind::stage, &RoleSpec::kind) > 0; }

  TROUPE_WIRE(roles, placed, has_own_reward)
};

}  // namespace troupe
