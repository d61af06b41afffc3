#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <caf/actor_system_config.hpp>
#include <caf/error.hpp>
#include <caf/sec.hpp>
#include <caf/typed_actor.hpp>

#include <troupe/engine/run/records.hpp>
#include <troupe/engine/schedule/position.hpp>
#include <troupe/engine/weights/manifest.hpp>

/// Every message, and what each role accepts. A message holds no pointer, tensor or handle, so any can cross a wire.
namespace troupe {

/// To itself: do the next slice of work, now that the mailbox has had its turn.
struct Work {
  TROUPE_WIRE()
};

struct Done {
  TROUPE_WIRE()
};

/// A rollout worker has its first weights.
struct Ready {
  TROUPE_WIRE()
};

/// A role is making progress.
struct Pulse {
  std::int64_t tokens_sampled = 0;

  TROUPE_WIRE(tokens_sampled)
};

/// A role's last word.
struct Failed {
  std::string role;
  std::int64_t rank = 0;
  std::string reason;
  bool bad_input = false;

  TROUPE_WIRE(role, rank, reason, bad_input)
};

/// Start nothing more, and keep what is finished.
struct Halt {
  TROUPE_WIRE()
};

struct Cancel {
  std::int64_t request = 0;

  TROUPE_WIRE(request)
};

/// A new version lies in this process's staging buckets.
struct Staged {
  TROUPE_WIRE()
};

/// Asks a source for its newest version, once it has one newer than this, and to hold that until it is released.
struct Borrow {
  std::int64_t newer_than = -1;

  TROUPE_WIRE(newer_than)
};

struct Loan {
  std::int64_t id = 0;
  Manifest manifest;

  TROUPE_WIRE(id, manifest)
};

/// Asks for one bucket of a loan. The one that was open before is let go.
struct Open {
  std::int64_t loan = 0;
  std::uint64_t bucket = 0;

  TROUPE_WIRE(loan, bucket)
};

/// Has the loader open a bucket of its version, and leave the hold on it under a ticket.
struct Read {
  std::uint64_t bucket = 0;

  TROUPE_WIRE(bucket)
};

struct Ticket {
  std::int64_t number = 0;

  TROUPE_WIRE(number)
};

struct Release {
  std::int64_t loan = 0;

  TROUPE_WIRE(loan)
};

/// Asks this process's checkpoint engine to fill a sink with a newer version. The sink is the engine's until it
/// answers.
struct Pull {
  std::int64_t sink_ticket = 0, newer_than = -1;

  TROUPE_WIRE(sink_ticket, newer_than)
};

struct Pulled {
  std::int64_t version = 0;

  TROUPE_WIRE(version)
};

/// From coordinator to trainer, which adds its part and passes it to the checkpoint writer.
struct Save {
  CheckpointState state;
  /// No step follows, so the tensors need no copy.
  bool last = false;
  bool write_final = false;
  std::int64_t tensors_ticket = 0;

  TROUPE_WIRE(state, last, write_final, tensors_ticket)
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

  TROUPE_WIRE(step, failure, complete)
};

template <class... Messages>
using Accepts = caf::typed_actor<caf::reacts_to<Messages>...>;

template <class Question, class Answer>
using Answers = caf::replies_to<Question>::template with<Answer>;

using CoordinatorActor = Accepts<Ready, Pulse, Group, StepReport, Saved, Failed, Halt, Work>;
using LoaderActor = caf::typed_actor<Answers<Read, Ticket>>;
using TrainerActor = Accepts<Batch, Save, Work>::extend<Answers<Halt, Done>>;
using RolloutActor = Accepts<Request, Cancel, Work>;
using RewardActor = Accepts<Group>;
using EngineActor =
    Accepts<Staged, Release>::extend<Answers<Borrow, Loan>, Answers<Open, OpenBucket>, Answers<Pull, Pulled>>;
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
