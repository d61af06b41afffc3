// Consumes: events and records, from every role.
// Produces: the run folder's logs, and the progress display.
// Waits for: the disk.

#include <optional>

#include <troupe/actors/role.hpp>
#include <troupe/engine/run/progress.hpp>
#include <troupe/engine/run/run_log.hpp>

namespace troupe {
namespace {

class MonitorRole : public Role<MonitorActor> {
 public:
  MonitorRole(Role role, std::shared_ptr<const Plan> plan, bool show_progress)
      : Role(std::move(role)), plan_(std::move(plan)), log_(*plan_) {
    if (show_progress) progress_.emplace(*plan_);
  }

  Behavior start() {
    log_.write(make_event("start", "monitor", 0));
    return {
        [this](const Event& event) {
          log_.write(event);
          if (progress_) progress_->event(event);
        },
        [this](const StepRecord& record) {
          const Json metrics = log_.write(record);
          if (progress_) progress_->step(metrics, record.report);
        },
        [this](const HeldOutRecord& record) {
          const Json result = log_.write(record);
          if (progress_) progress_->held_out(result);
        },
        [this](const Status& status) {
          if (progress_) progress_->status(status);
        },
        [this](Flush) {
          log_.sync();
          return Done{};
        },
    };
  }

 private:
  std::shared_ptr<const Plan> plan_;
  RunLog log_;
  std::optional<Progress> progress_;
};

}  // namespace

MonitorActor spawn_monitor(caf::actor_system& system, const Cast& cast, std::shared_ptr<const Plan> plan,
                           bool show_progress) {
  return spawn_role<MonitorRole>(system, cast, "monitor", 0, std::move(plan), show_progress);
}

}  // namespace troupe
