#pragma once

#include <chrono>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <variant>

#include <caf/actor_system.hpp>
#include <caf/stateful_actor.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <caf/typed_response_promise.hpp>
#include <unistd.h>

#include <troupe/actors/context.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/host.hpp>

namespace troupe {

inline caf::timespan timespan_of(double seconds) {
  return std::chrono::duration_cast<caf::timespan>(std::chrono::duration<double>(seconds));
}

/// Returns an event of a role in this process.
inline Event make_event(std::string name, std::string role, std::int64_t rank, std::int64_t version = -1,
                        std::string detail = "", std::vector<Figure> figures = {}) {
  return {std::move(name),   std::move(role),   rank, host_name(), ::getpid(), unix_seconds(), version,
          std::move(detail), std::move(figures)};
}

/// Completes an event from a plain class, which knows neither the time nor its own process.
inline Event stamped(Event event) {
  event.time = unix_seconds();
  if (!event.host.empty()) return event;
  event.host = host_name();
  event.pid = ::getpid();
  return event;
}

/// The base class of all roles. A role is a class with a constructor that takes this, and a start() that returns its
/// first behaviour.
template <class Actor>
class RoleActor {
 public:
  using Handle = Actor;
  using Behavior = Actor::behavior_type;

  RoleActor(Actor::pointer self, RoleContext context, std::string name, std::int64_t rank)
      : self_(self), context_(std::move(context)), name_(std::move(name)), rank_(rank) {}

  const RunConfig& config() const { return process().config; }

 protected:
  Process& process() const { return *context_.process; }
  const Setup& setup() const { return *context_.process->setup; }
  const std::string& name() const { return name_; }
  std::int64_t rank() const { return rank_; }
  /// Returns the name by which other engines know this role's engine.
  Peer peer() const { return peer_of(name_, rank_, context_.incarnation); }

  /// Returns the sender of the message that is being handled.
  template <class Other>
  Other sender() const {
    return caf::actor_cast<Other>(self_->current_sender());
  }

  void event(std::string name, std::int64_t version = -1, std::string detail = "", std::vector<Figure> figures = {}) {
    self_->send(context_.monitor,
                make_event(std::move(name), name_, rank_, version, std::move(detail), std::move(figures)));
  }

  /// Logs what the user's code has done, and fails if there is a `failure`.
  void report(std::vector<Event> events, const std::string& failure) {
    for (Event& one : events) {
      if (one.pid != 0) one.host = host_name();
      self_->send(context_.monitor, stamped(std::move(one)));
    }
    if (!failure.empty()) throw Error("{}", failure);
  }

  /// Reports the role's activity to the monitor, which keeps the trace and how busy the role is. Only a change is sent.
  void doing(std::string_view activity, std::int64_t version = -1) {
    if (doing_.activity == activity && doing_.version == version) return;
    doing_ = {name_, rank_, std::string(activity), version, unix_seconds()};
    self_->send(context_.monitor, doing_);
  }
  void waiting() { doing(""); }

  template <class Receiver, class... Messages>
  void send_any(const Receiver& receiver, std::variant<Messages...> message) {
    std::visit([&](auto& content) { self_->send(receiver, std::move(content)); }, message);
  }

  /// Shows the coordinator that work goes on, a few times a second at most.
  void pulse(std::int64_t tokens_sampled = 0) {
    unreported_tokens_ += tokens_sampled;
    if (const double now = steady_seconds(); now > next_pulse_) {
      next_pulse_ = now + 0.1;
      self_->send(context_.coordinator, Pulse{std::exchange(unreported_tokens_, 0)});
    }
  }

  /// Asks for one Work message, behind whatever is in the mailbox now. Its handler calls take_turn().
  void request_turn() {
    if (!std::exchange(turn_requested_, true)) self_->send(self_, Work{});
  }
  void take_turn() { turn_requested_ = false; }

  /// Returns the handler for a request whose receiver reports its own failure to the coordinator, which then ends this
  /// role too.
  static auto ignore_error() {
    return [](const caf::error&) {};
  }

  Actor::pointer self_;
  RoleContext context_;

 private:
  std::string name_;
  std::int64_t rank_;
  Doing doing_;
  bool turn_requested_ = false;
  double next_pulse_ = 0;
  std::int64_t unreported_tokens_ = 0;
};

/// Returns the Failed message that describes an exception.
inline Failed failure_of(const std::exception_ptr& exception, std::string role, std::int64_t rank,
                         std::int64_t incarnation) {
  Failed failed{std::move(role), rank, "", Failed::Kind::crash, incarnation, ::getpid(), host_name()};
  try {
    std::rethrow_exception(exception);
  } catch (const std::exception& error) {
    failed.reason = error.what();
    if (dynamic_cast<const Error*>(&error) != nullptr) failed.kind = Failed::Kind::error;
    if (dynamic_cast<const InputError*>(&error) != nullptr) failed.kind = Failed::Kind::bad_input;
    if (dynamic_cast<const PeerError*>(&error) != nullptr) failed.kind = Failed::Kind::consequence;
  } catch (...) {
    failed.reason = "an exception of unknown type";
  }
  return failed;
}

/// Runs a role on a thread of its own. This is the one place where its exceptions become a message and an exit.
template <class R, class... Args>
R::Handle spawn_role(caf::actor_system& system, const RoleContext& context, std::string name, std::int64_t rank,
                     Args... args) {
  using Self = R::Handle::template stateful_pointer<std::unique_ptr<R>>;
  // The arguments are passed on, not captured, so that nothing but the role holds them and they end with it.
  const auto start = [](Self self, RoleContext own_context, std::string own_name, std::int64_t own_rank,
                        Args... own_args) -> R::Behavior {
    const std::int64_t incarnation = own_context.incarnation;
    self->set_exception_handler([=, coordinator = own_context.coordinator](std::exception_ptr& exception) {
      const Failed failed = failure_of(exception, own_name, own_rank, incarnation);
      if (coordinator) self->send(coordinator, failed);
      return caf::make_error(caf::sec::runtime_error, failed.reason);
    });
    self->state =
        std::make_unique<R>(RoleActor<typename R::Handle>(self, std::move(own_context), std::move(own_name), own_rank),
                            std::move(own_args)...);
    return self->state->start();
  };
  return system.spawn<caf::detached>(+start, RoleContext(context), std::move(name), rank, std::move(args)...);
}

}  // namespace troupe
