#include <algorithm>
#include <utility>

#include <troupe/engine/monitor/timeline.hpp>

namespace troupe {

std::string track_of(const std::string& role, std::int64_t rank) { return fmt::format("{} {}", role, rank); }

BusySeconds BusySeconds::operator-(const BusySeconds& before) const {
  BusySeconds spent{roles, checkpoint - before.checkpoint};
  for (std::size_t i = 0; i < before.roles.size(); ++i) spent.roles.at(i).value -= before.roles[i].value;
  return spent;
}

Timeline::Timeline(const RoleTable& roles, bool has_gateway) {
  for (const RoleSpec& role : roles.by_device()) teams_[roles_.emplace_back(role.name)].size = role.count;
  if (has_gateway) teams_[roles_.emplace_back("gateway")].size = 1;
}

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
  const auto seconds_of = [&](const std::string& role) {
    Team& team = teams_[role];
    for (auto& [rank, actor] : team.actors) team.count(actor, now);
    return team.busy_seconds;
  };
  BusySeconds busy{.checkpoint = seconds_of("checkpoint_writer")};
  for (const std::string& role : roles_) busy.roles.push_back({role, seconds_of(role)});
  return busy;
}

}  // namespace troupe
