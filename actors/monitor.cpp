// Consumes: events, records and changes of activity, from every role.
// Produces: the run folder's logs and trace, the progress display, the calls of a user's listener, and the lines
// for roles that listen.
// Waits for: the disk, and that listener.

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/monitor/monitor.hpp>

namespace troupe {
namespace {

class MonitorRole : public RoleActor<MonitorActor> {
 public:
  MonitorRole(RoleActor role, std::shared_ptr<const Plan> plan, Audience audience)
      : RoleActor(std::move(role)),
        plan_(std::move(plan)),
        listener_(std::move(audience.listener)),
        monitor_(*plan_, make_event("start", "monitor", 0), audience.show_progress,
                 std::bind_front(&MonitorRole::tell, this)) {}

  Behavior start() {
    return {
        pass_on<Event>(),
        pass_on<StepRecord>(),
        pass_on<HeldOutRecord>(),
        pass_on<Status>(),
        pass_on<Doing>(),
        [this](Flush flush) {
          if (flush.is_last) monitor_.close(unix_seconds());
          monitor_.sync();
          return Done{};
        },
    };
  }

 private:
  template <class Message>
  std::function<void(Message&)> pass_on() {
    return [this](const Message& message) { monitor_.handle(message, unix_seconds()); };
  }

  /// A listener that throws stops the run, which still needs its logs to save.
  void tell(const std::string& name, const Json& line) {
    if ((name == "step" || name == "validation") && process().roles.first(RoleKind::listener) != nullptr) {
      self_->send(context_.coordinator, RunEvent{name, line.at("step"), to_text(line)});
    }
    try {
      if (listener_) listener_(name, line);
    } catch (...) {
      listener_ = {};
      self_->send(context_.coordinator, failure_of(std::current_exception(), "listener", 0, 0));
    }
  }

  std::shared_ptr<const Plan> plan_;
  Monitor::Listener listener_;
  Monitor monitor_;
};

}  // namespace

MonitorActor spawn_monitor(caf::actor_system& system, const RoleContext& context, std::shared_ptr<const Plan> plan,
                           Audience audience) {
  return spawn_role<MonitorRole>(system, context, "monitor", 0, std::move(plan), std::move(audience));
}

}  // namespace troupe
