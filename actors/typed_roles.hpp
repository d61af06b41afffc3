#pragma once

#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/typed_actor.hpp>

#include <troupe/actors/inspect.hpp>
#include <troupe/actors/role.hpp>

// A Control goes only to an actor of the same process.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(troupe::Control)

/// This file declares the messages of a source, a stage or a listener that is a typed CAF actor.
namespace troupe {

/// This message asks a source for the pick of this index.
struct NextPick {
  std::int64_t index = 0;

  TROUPE_WIRE(index)
};

/// This message asks a source for its SavedSource.
struct SaveSource {
  TROUPE_WIRE()
};

/// A source's state. A source that receives this message has to restore that state.
struct SavedSource {
  std::string bytes;

  TROUPE_WIRE(bytes)
};

using SourceActor = caf::typed_actor<caf::replies_to<NextPick>::with<Pick>, caf::reacts_to<TaskResult>,
                                     caf::replies_to<SaveSource>::with<SavedSource>, caf::reacts_to<SavedSource>>;
using StageActor = caf::typed_actor<caf::replies_to<Group>::with<Group>>;
using ListenerActor = caf::typed_actor<caf::reacts_to<RunEvent, Control>>;

/// A function of this type spawns the actor of one worker, in `*worker.system` and with `caf::detached`.
template <class Actor>
using Spawn = std::function<Actor(const Worker& worker)>;

/// Each worker spawns its actor at its first call, waits for each answer, and ends the actor when it ends itself. An
/// error, or the actor's end, counts as an exception.
SourceFactory source_actor(Spawn<SourceActor> spawn);
StageFunction stage_actor(Spawn<StageActor> spawn);
RoleFunction listener_actor(Spawn<ListenerActor> spawn);

}  // namespace troupe
