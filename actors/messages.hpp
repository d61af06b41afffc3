#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <caf/actor.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/error.hpp>
#include <caf/sec.hpp>
#include <caf/typed_actor.hpp>

#include <troupe/engine/cluster/roster.hpp>
#include <troupe/engine/run/records.hpp>
#include <troupe/engine/run/setup.hpp>
#include <troupe/engine/schedule/position.hpp>
#include <troupe/engine/weights/lender.hpp>
#include <troupe/engine/weights/routes.hpp>

/// Every message, and what each role accepts. A message holds no pointer or tensor, so any can cross a wire. The
/// handles of actors travel beside it.
namespace troupe {

/// To itself: do the next slice of work, now that the mailbox has had its turn.
struct Work {
  TROUPE_WIRE()
};

struct Done {
  TROUPE_WIRE()
};

/// From a trainer or a rollout worker, which is the sender: it has started.
struct Joined {
  std::string role;
  std::int64_t rank = 0;

  TROUPE_WIRE(role, rank)
};

/// To a trainer: form the group and get the first weights.
struct Load {
  TROUPE_WIRE()
};

/// A trainer or a rollout worker has its first weights.
struct Ready {
  std::string role;
  std::int64_t rank = 0;

  TROUPE_WIRE(role, rank)
};

/// A role is making progress.
struct Pulse {
  std::int64_t tokens_sampled = 0;

  TROUPE_WIRE(tokens_sampled)
};

/// A role cannot go on.
struct Failed {
  enum class Kind : std::uint8_t {
    error,
    bad_input,
    /// Its process has ended or fallen silent.
    lost,
    /// It is sound itself, but a peer has failed it.
    consequence,
  };

  std::string role;
  std::int64_t rank = 0;
  std::string reason;
  Kind kind = Kind::error;

  TROUPE_WIRE(role, rank, reason, kind)
};

/// Start nothing more, and keep what is finished.
struct Halt {
  /// The signal that asked for it, in whichever process.
  std::int32_t signal = 0;

  TROUPE_WIRE(signal)
};

struct Cancel {
  std::int64_t request = 0;

  TROUPE_WIRE(request)
};

/// To the tracker, with the source's engine: a new version lies in its staging.
struct Announce {
  Manifest manifest;
  Peer source;
  /// Which of the version's sources this is.
  std::uint64_t index = 0, count = 1;

  TROUPE_WIRE(manifest, source, index, count)
};

/// The answer to a Seek, with each holder's engine; or with a null handle, if that is lost.
struct Route {
  Manifest manifest;
  std::vector<std::string> holders;
  bool is_source = false;

  TROUPE_WIRE(manifest, holders, is_source)
};

/// To the tracker: this receiver has all of a version.
struct Whole {
  std::string receiver;
  Channel channel = Channel::sampler;
  std::int64_t version = 0;

  TROUPE_WIRE(receiver, channel, version)
};

/// Nobody will ask for this version any more. The tracker passes it on to all who hold it.
struct Withdraw {
  Channel channel = Channel::sampler;
  std::int64_t version = 0;

  TROUPE_WIRE(channel, version)
};

/// A reader has finished with all that it has opened.
struct Release {
  std::string reader;

  TROUPE_WIRE(reader)
};

/// From the tracker: that engine has ended. CAF tells only process 0 when a process is lost.
struct Gone {
  std::string peer;

  TROUPE_WIRE(peer)
};

/// From a role to its engine: fill this sink with a newer version. The sink is the engine's until it answers.
struct Pull {
  Channel channel = Channel::sampler;
  std::int64_t sink_ticket = 0, newer_than = -1;
  /// The buckets stay mapped, which makes the next version faster and counts as this process's memory too.
  bool keeps_mapped = false;

  TROUPE_WIRE(channel, sink_ticket, newer_than, keeps_mapped)
};

struct Pulled {
  std::int64_t version = 0;

  TROUPE_WIRE(version)
};

/// A trainer's part in a gather among the ranks of a group, through which they exchange their addresses.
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

/// From the coordinator to a trainer of each share, which publishes its tensors and sends it back; then to the
/// checkpoint writer.
struct Save {
  CheckpointState state;
  /// No step starts until it is written, so the tensors need no copy.
  bool in_place = false;
  bool write_final = false;

  TROUPE_WIRE(state, in_place, write_final)
};

struct Saved {
  std::int64_t step = 0;

  TROUPE_WIRE(step)
};

/// Answered once all earlier records are on the disk.
struct Flush {
  TROUPE_WIRE()
};

/// How a run ended.
struct Outcome {
  std::int64_t step = 0;
  /// Its reason is empty unless the run failed.
  Failed failure;
  bool complete = false;
  std::int32_t signal = 0;

  TROUPE_WIRE(step, failure, complete, signal)
};

/// The answer to a Hello, with the handles of a Cast.
struct Welcome {
  std::int64_t rank = 0;
  std::int32_t core_table = -1;
  bool several_hosts = false;
  SetupText setup;

  TROUPE_WIRE(rank, core_table, several_hosts, setup)
};

/// To a worker's process: the job is over.
struct Dismiss {
  TROUPE_WIRE()
};

template <class... Messages>
using Accepts = caf::typed_actor<caf::reacts_to<Messages>...>;

template <class Question, class Answer>
using Answers = caf::replies_to<Question>::template with<Answer>;

using CoordinatorActor = Accepts<Joined, Ready, Pulse, Group, StepReport, Save, Saved, Failed, Halt, Work>;
using TrainerActor = Accepts<Load, Batch, Save, Work>::extend<Answers<Halt, Done>>;
using RolloutActor = Accepts<Request, Cancel, Work>;
using RewardActor = Accepts<Group>;
using EngineActor = Accepts<Open, Opened, Release, Withdraw, Gone,
                            Work>::extend<caf::reacts_to<Route, std::vector<caf::actor>>, Answers<Pull, Pulled>>;
using TrackerActor = Accepts<Seek, Whole, Withdraw>::extend<caf::reacts_to<Announce, caf::actor>>;
using RendezvousActor = Accepts<Gather>;
using WriterActor = Accepts<Save>;
using MonitorActor = Accepts<Event, StepRecord, HeldOutRecord, Status>::extend<Answers<Flush, Done>>;

/// CAF sees each message as one string of bytes: its own serializer garbles NaN and never finishes an infinity.
/// Within a process nothing is serialized.
template <class Inspector, wire::Struct Message>
Inspector::result_type inspect(Inspector& inspector, Message& message) {
  std::string bytes;
  if constexpr (Inspector::reads_state) {
    bytes = wire::encode(message);
    return inspector(bytes);
  } else {
    if (caf::error error = inspector(bytes)) return error;
    try {
      message = wire::decode<Message>(bytes);
    } catch (const Error& error) {
      return caf::make_error(caf::sec::invalid_argument, std::string(error.what()));
    }
    return caf::none;
  }
}

/// Names each message, so that another process can read it.
void announce_messages(caf::actor_system_config& config);

}  // namespace troupe
