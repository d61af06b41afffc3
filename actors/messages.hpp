#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <caf/actor.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/typed_actor.hpp>

#include <troupe/actors/inspect.hpp>
#include <troupe/engine/cluster/roster.hpp>
#include <troupe/engine/memory/census.hpp>
#include <troupe/engine/plan/setup.hpp>
#include <troupe/engine/schedule/orders.hpp>
#include <troupe/engine/sources/source_calls.hpp>
#include <troupe/engine/trajectory/records.hpp>
#include <troupe/engine/trajectory/run_event.hpp>
#include <troupe/engine/weights/checkpoint_engine.hpp>

/// This file declares what each role accepts, and the messages that no class in engine/ needs. A message holds no
/// pointer or tensor, so any can cross a wire. The handles of actors travel beside it.
namespace troupe {

/// A role sends this to itself, to do the next slice of work once the mailbox has had its turn.
struct Work {
  TROUPE_WIRE()
};

struct Done {
  TROUPE_WIRE()
};

struct Pulled {
  std::int64_t version = 0;

  TROUPE_WIRE(version)
};

/// A trainer's contribution to a gather among the ranks of a group, through which they exchange their addresses.
struct Gather {
  std::string group;
  std::int64_t rank = 0, size = 1;
  std::string bytes;

  TROUPE_WIRE(group, rank, size, bytes)
};

struct Gathered {
  std::vector<std::string> by_rank;

  TROUPE_WIRE(by_rank)
};

/// A sampler asks how much of its GPU it may use.
struct AskShare {
  GpuReport own;

  TROUPE_WIRE(own)
};

/// A request that the monitor answers once all earlier records are on the disk.
struct Flush {
  /// Whether the monitor is about to end.
  bool is_last = false;

  TROUPE_WIRE(is_last)
};

/// The answer to a Hello, with the handles of a RoleContext. It comes again with each new coordinator.
struct Welcome {
  std::int64_t rank = 0;
  std::int32_t core_table = -1;
  bool several_hosts = false;
  SetupText setup;
  /// This flag is copied from the Network of process 0.
  bool uses_interface = false;

  TROUPE_WIRE(rank, core_table, several_hosts, setup, uses_interface)
};

/// This tells a worker's process to end.
struct Dismiss {
  /// The reason is empty if the job is over.
  std::string why;

  TROUPE_WIRE(why)
};

template <class... Messages>
using Accepts = caf::typed_actor<caf::reacts_to<Messages>...>;

template <class Question, class Answer>
using Answers = caf::replies_to<Question>::template with<Answer>;

using CoordinatorActor = Accepts<Joined, Ready, Pulse, Blocked, Group, Picks, Answered, Wished, RunEvent, StepReport,
                                 Save, Saved, Stopped, Failed, Halt, Work>;
using TrainerActor = Accepts<Load, Batch, Save, Halt, Work>;
using RolloutActor = Accepts<Task, Generate, Forget, Cancel, Published, Work>;
using RewardActor = Accepts<Group, Work>;
/// An Assignment comes with its sampler.
using GatewayActor = Accepts<Cancel, Hosting, Generated, Work>::extend<caf::reacts_to<Assignment, caf::actor>>;
/// A source, a stage or a listener gets the message of its kind.
using WorkerActor = Accepts<PickCall, Group, RunEvent, Work>;
/// A Route comes with its holders' engines, and a Pull with the ticket of a sink, which is the engine's until it
/// answers.
using EngineActor =
    Accepts<Open, Opened, Release, Withdraw, Gone, Work>::extend<caf::reacts_to<Route, std::vector<caf::actor>>,
                                                                 caf::replies_to<Pull, std::int64_t>::with<Pulled>>;
/// An Announce comes with the source's engine.
using TrackerActor = Accepts<Seek, Whole, Retain>::extend<caf::reacts_to<Announce, caf::actor>>;
using RendezvousActor = Accepts<Gather, GpuReport>::extend<Answers<AskShare, GpuShare>>;
using WriterActor = Accepts<Save>;
using MonitorActor = Accepts<Event, StepRecord, HeldOutRecord, Status, Doing>::extend<Answers<Flush, Done>>;

/// Names each message, so that another process can read it.
void announce_messages(caf::actor_system_config& config);

}  // namespace troupe
