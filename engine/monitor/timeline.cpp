#include <algorithm>
#include <utility>

#include <troupe/engine/monitor/timeline.hpp>

namespace troupe {

std::string track_of(const std::string& role, std::int64_t rank) { return fmt::format("{} {}", role, rank); }

Timeline::Timeline(std::int64_t trainers, std::int64_t samplers)
    : teams_{{"trainer", {.size = trainers}}, {"rollout", {.size = samplers}}} {}

void Timeline::Team::count(Actor& actor, double until) {
  if (until <= actor.counted_until) return;
  const double seconds = until - std::exchange(actor.counted_until, until);
  if (!actor.doing.activity.empty()) busy_seconds += seconds / static_cast<double>(std::max(size, std::ssize(actors)));
}

std::optional<Span> Timeline::note(const Doing& doing) {
  Team& team = teams_[doing.role];
  Actor& actor = team.actors[doing.rank];
  // Another host's clock may be behind, and a track's spans must not overlap.
  const double time = std::max(doing.time, actor.doing.time);
  team.count(actor, time);
  const Doing before = std::exchange(actor.doing, doing);
  actor.doing.time = time;
  if (before.activity.empty()) return std::nullopt;
  return Span{track_of(before.role, before.rank), before.activity, before.time, time, before.version};
}

std::vector<Span> Timeline::close(double now) {
  std::vector<Span> spans;
  for (const auto& [role, team] : teams_) {
    for (const auto& [rank, actor] : team.actors) {
      if (auto span = note({.role = role, .rank = rank, .time = now})) spans.push_back(std::move(*span));
    }
  }
  return spans;
}

BusySeconds Timeline::busy(double now) {
  const auto seconds_of = [&](const char* role) {
    Team& team = teams_[role];
    for (auto& [rank, actor] : team.actors) team.count(actor, now);
    return team.busy_seconds;
  };
  return {seconds_of("trainer"), seconds_of("rollout"), seconds_of("reward"), seconds_of("checkpoint_writer")};
}

}  // namespace troupe
