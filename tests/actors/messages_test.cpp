#include <cmath>

#include <caf/actor_system.hpp>
#include <caf/binary_deserializer.hpp>
#include <caf/binary_serializer.hpp>
#include <caf/make_message.hpp>
#include <catch2/catch_test_macros.hpp>

#include <troupe/actors/messages.hpp>

using namespace troupe;

namespace {

/// Stands for any member, to count how many a struct has.
struct Anything {
  template <class T>
  operator T() const;
};

template <class T, class... Members>
constexpr std::size_t member_count() {
  if constexpr (requires { T{Members{}..., Anything{}}; }) return member_count<T, Members..., Anything>();
  return sizeof...(Members);
}

template <class... T>
constexpr bool sends_every_member = ((member_count<T>() == std::tuple_size_v<decltype(T().wire_fields())>) && ...);

static_assert(sends_every_member<Announce, AskShare, GpuReport, GpuShare, PromptSizes, Batch, Blocked, Cancel, Dismiss,
                                 Published, Retain, Stopped, CheckpointState, Event, Failed, Figure, Gather, Gathered,
                                 Gone, Group, Halt, HeldOutRecord, Hello, Joined, Manifest, ModelText, Open, OpenBucket,
                                 Opened, Outcome, Peer, Position, Pull, Pulled, Pulse, Ready, Release, Task, Route,
                                 Trajectory, Save, Saved, Seek, SetupText, Status, StepRecord, StepReport, TensorInfo,
                                 Welcome, Whole, Window, Withdraw, Answered, Wished, Branch, Composition, Filtered,
                                 Location, Pick, PickCall, Picks, RoleSpec, RunEvent, SourceState, TaskResult,
                                 Assignment, Hosting, Generate, Generated, Forget, Alternative, Turn>);
// Sampling lists the members of its distribution one by one.
static_assert(member_count<Sampling>() - 1 + member_count<Distribution>() ==
              std::tuple_size_v<decltype(Sampling().wire_fields())>);

/// Through CAF's own serializer, as between two processes.
template <class Message>
Message across_the_wire(caf::actor_system& system, const Message& sent) {
  std::vector<char> bytes;
  caf::message outgoing = caf::make_message(sent), incoming;
  REQUIRE_FALSE(caf::binary_serializer(system, bytes)(outgoing));
  REQUIRE_FALSE(caf::binary_deserializer(system, bytes)(incoming));
  REQUIRE(incoming.match_elements<Message>());
  CHECK(wire::encode(incoming.get_as<Message>(0)) == wire::encode(sent));
  return incoming.get_as<Message>(0);
}

template <class... Inputs, class... Outputs>
void send_all(caf::actor_system& system, caf::detail::type_list<caf::typed_mpi<Inputs, Outputs>...> /*interface*/) {
  (across_the_wire(system, caf::detail::tl_head_t<Inputs>{}), ...);
}

}  // namespace

TEST_CASE("every message of every role crosses a wire, with NaN and infinity intact") {
  caf::actor_system_config config;
  announce_messages(config);
  caf::actor_system system(config);
  send_all(system, CoordinatorActor::signatures{});
  send_all(system, TrainerActor::signatures{});
  send_all(system, RolloutActor::signatures{});
  send_all(system, GatewayActor::signatures{});
  send_all(system, WorkerActor::signatures{});
  send_all(system, EngineActor::signatures{});
  send_all(system, MonitorActor::signatures{});
  send_all(system, TrackerActor::signatures{});
  send_all(system, RendezvousActor::signatures{});
  across_the_wire(system, Done{});
  across_the_wire(system, Dismiss{});
  across_the_wire(system, GpuShare{});
  across_the_wire(system, Pulled{3});
  across_the_wire(system, Gathered{{"a", "bc"}});
  across_the_wire(system, Hello{"trainer", 1});
  across_the_wire(system, Welcome{.setup = {.model = {.weight_names = {"w"}}}});

  const Group group = across_the_wire(system, Group{{.prompt = {1, 2}}, {{.logprobs = {-INFINITY}, .reward = NAN}}});
  CHECK(std::isinf(group.samples.at(0).logprobs.at(0)));
  CHECK(std::isnan(group.samples.at(0).reward));
}
