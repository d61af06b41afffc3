#pragma once

#include <cstdint>
#include <string>

#include <troupe/engine/schedule/failure.hpp>
#include <troupe/engine/trajectory/generation.hpp>
#include <troupe/engine/trajectory/position.hpp>

/// These are the messages between the coordinator and the other roles.
namespace troupe {

/// A worker has started.
struct Joined {
  std::string role;
  std::int64_t rank = 0, incarnation = 0;

  TROUPE_WIRE(role, rank, incarnation)
};

/// This tells a trainer to form the group and get the first weights.
struct Load {
  TROUPE_WIRE()
};

/// This tells a sampler that there is a version to get.
struct Published {
  std::int64_t version = 0;

  TROUPE_WIRE(version)
};

/// A worker has any weights that it needs, and takes work.
struct Ready {
  std::string role;
  std::int64_t rank = 0, incarnation = 0;

  TROUPE_WIRE(role, rank, incarnation)
};

/// A source, a stage or a listener has finished a call.
struct Answered {
  std::string role;
  std::int64_t rank = 0, incarnation = 0;

  TROUPE_WIRE(role, rank, incarnation)
};

/// A listener has asked this of its Control.
struct Wished {
  std::int64_t more_samplers = 0;
  bool stops = false;

  TROUPE_WIRE(more_samplers, stops)
};

/// A role is making progress.
struct Pulse {
  std::int64_t tokens_sampled = 0;

  TROUPE_WIRE(tokens_sampled)
};

/// A trainer has waited for the others for cluster.timeout_seconds, and still does. It repeats this twice a second.
struct Blocked {
  std::int64_t rank = 0;

  TROUPE_WIRE(rank)
};

/// The coordinator sends this to a trainer of each share, which publishes its tensors and sends it back. It then goes
/// to the checkpoint writer.
struct Save {
  std::int64_t id = 0, share = 0;
  CheckpointState state;
  /// No step starts until it is written, so the tensors need no copy.
  bool in_place = false;
  bool write_final = false;
  /// These older checkpoints stay whatever checkpoint.keep says: the best, and those that may yet turn out to be.
  std::vector<std::int64_t> spared;

  TROUPE_WIRE(id, share, state, in_place, write_final, spared)
};

struct Saved {
  std::int64_t id = 0;

  TROUPE_WIRE(id)
};

/// This tells a worker to start nothing more, and to keep what is finished.
struct Halt {
  /// This is the signal that asked for the halt, in whichever process, or 0.
  std::int32_t signal = 0;

  TROUPE_WIRE(signal)
};

/// A trainer's answer to a Halt. It follows the report of any step that is finished, and no other will be.
struct Stopped {
  std::int64_t rank = 0;

  TROUPE_WIRE(rank)
};

/// This tells the coordinator's owner to interrupt what the workers compute.
struct Stopping {
  TROUPE_WIRE()
};

/// How a coordinator has ended.
struct Outcome {
  /// This is the step of the newest checkpoint.
  std::int64_t step = 0;
  /// Its reason is empty unless the run failed.
  Failed failure;
  bool complete = false;
  /// New trainers could go on from the last checkpoint.
  bool restarts = false;

  TROUPE_WIRE(step, failure, complete, restarts)
};

}  // namespace troupe
