#include <algorithm>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/monitor/monitor.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

Monitor::Monitor(const Plan& plan, const Event& own, bool show_progress, Listener listener)
    : plan_(plan),
      own_(own),
      listener_(std::move(listener)),
      log_(plan),
      board_(plan.config.run.dir, own.time),
      trace_(plan.config.run.dir),
      timeline_(RoleTable(plan.config), plan.max_episodes > 0),
      health_(plan.config, plan.has_reward) {
  if (show_progress) progress_.emplace(plan);
  read_log(fs::path(plan.config.run.dir) / "metrics.jsonl", [this](const Json& metrics) {
    health_.step(metrics);
    if (progress_) progress_->recall(metrics);
  });
  handle(own, own.time);
}

void Monitor::handle(const Event& event, double /*now*/) {
  const Json line = log_.write(event);
  trace(event);
  if (progress_) progress_->event(event);
  listener_(event.name, line);
}

void Monitor::trace(const Event& event) {
  // An engine's track is named after the role that it serves.
  if (event.role == "checkpoint_engine" && event.name == "start") return;
  const std::string track = track_of(event.role, event.rank);
  if (event.name == "lost" || event.name == "left") {
    handle(Doing{.role = event.role, .rank = event.rank, .time = event.time}, event.time);
  }
  if (event.name == "left") timeline_.forget(event.role, event.rank);
  const auto seconds = std::ranges::find(event.figures, "seconds", &Figure::name);
  if (event.name == "pulled" && seconds != event.figures.end()) {
    trace_.write({track + " engine", "receive", event.time - seconds->value, event.time, event.version});
  } else if (event.name == "served" || event.name == "rerouted") {
    trace_.mark(track + " engine", event.name, event.time, event.detail);
  } else if (lists({"start", "lost", "left", "restart", "failed", "stopping", "reissued", "warning"}, event.name)) {
    // People pass traces on, so private errors are left out.
    trace_.mark(track, event.name, event.time, has_private_errors(plan_.config, event.role) ? "" : event.detail);
  }
}

void Monitor::handle(const StepRecord& record, double now) {
  const BusySeconds before = std::exchange(busy_, timeline_.busy(now));
  const Json metrics = log_.write(record, busy_ - before);
  const std::int64_t step = record.report.step;
  board_.step(metrics, now);
  const double began = step_ended_ > 0 ? step_ended_ : now - record.step_seconds;
  trace_.write({track_of("coordinator", 0), fmt::format("step {}", step), began, step_ended_ = std::max(began, now)});
  if (progress_) progress_->step(metrics, record.report);
  listener_("step", metrics);
  for (std::string& warning : health_.step(metrics, step == plan_.end.step)) warn(std::move(warning), step, now);
}

void Monitor::warn(std::string text, std::int64_t step, double now) {
  handle(Event{"warning", own_.role, own_.rank, own_.host, own_.pid, now, step, std::move(text)}, now);
}

void Monitor::handle(const HeldOutRecord& record, double now) {
  const Json result = log_.write(record);
  board_.held_out(result, now);
  if (progress_) progress_->held_out(result);
  listener_("validation", result);
  for (std::string& warning : health_.held_out(record.groups)) warn(std::move(warning), result.at("step"), now);
}

void Monitor::handle(const Status& status, double now) {
  if (progress_) progress_->status(status, timeline_.busy(now));
}

void Monitor::handle(const Doing& doing, double /*now*/) {
  if (const std::optional<Span> span = timeline_.note(doing)) trace_.write(*span);
}

void Monitor::close(double now) {
  for (const Span& span : timeline_.close(now)) trace_.write(span);
  trace_.close();
}

}  // namespace troupe
