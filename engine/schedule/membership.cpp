#include <algorithm>
#include <ranges>

#include <troupe/engine/schedule/membership.hpp>

namespace troupe {

bool Membership::raise(const std::string& role, std::int64_t rank, std::int64_t incarnation, State state) {
  Member& known = members_[role][rank];
  if (std::pair(incarnation, state) <= std::pair(known.incarnation, known.state)) return false;
  known = {incarnation, state};
  return true;
}

std::vector<std::int64_t> Membership::ranks(const std::string& role, State at_least) const {
  std::vector<std::int64_t> all;
  if (!members_.contains(role)) return all;
  for (const auto& [rank, member] : members_.at(role)) {
    if (member.state >= at_least && member.state != State::gone) all.push_back(rank);
  }
  return all;
}

bool Membership::has_all(RoleKind kind, State at_least) const {
  return std::ranges::all_of(roles_, [&](const RoleSpec& role) {
    // A sampler beyond those of the table does not stand in for one of them.
    return role.kind != kind || std::ranges::count_if(ranks(role.name, at_least), [&](std::int64_t rank) {
                                  return rank < role.count;
                                }) == role.count;
  });
}

bool Membership::has_all() const {
  // A sampler joins for all its ranks.
  return std::ranges::all_of(roles_, [&](const RoleSpec& role) {
    return role.kind == RoleKind::follower || has_all(role.kind, State::joined);
  });
}

void Membership::asked(const std::string& role, std::int64_t rank, double now) {
  if (roles_.at(role).deadline_seconds == 0) return;
  if (Member& member = members_[role][rank]; member.owed++ == 0) member.quiet_since = now;
}

void Membership::answered(const Answered& answer, double now) {
  Member& member = members_[answer.role][answer.rank];
  if (answer.incarnation != member.incarnation) return;
  member.owed = std::max<std::int64_t>(0, member.owed - 1);
  member.quiet_since = now;
}

bool Membership::is_owed_by(RoleKind kind) const {
  return std::ranges::any_of(members_, [&](const auto& role) {
    return roles_.at(role.first).kind == kind &&
           std::ranges::any_of(std::views::values(role.second), [](const Member& member) { return member.owed > 0; });
  });
}

std::vector<Failed> Membership::overdue(double now, double at_most) const {
  std::vector<Failed> failures;
  for (const auto& [role, members] : members_) {
    const RoleSpec& spec = roles_.at(role);
    const char* key = spec.is_built_in ? "rollout.deadline_seconds" : "its deadline_seconds";
    for (const auto& [rank, member] : members) {
      if (member.owed == 0 || now - member.quiet_since <= std::min(spec.deadline_seconds, at_most)) continue;
      failures.push_back(
          {role, rank,
           fmt::format("it has answered nothing for {:.0f} s. If it is only slow, raise {}", now - member.quiet_since,
                       at_most < spec.deadline_seconds ? "run.stall_seconds" : key),
           Failed::Kind::lost, member.incarnation});
    }
  }
  return failures;
}

void Membership::restart_deadlines(double now) {
  for (auto& [role, members] : members_) {
    for (auto& [rank, member] : members) member.quiet_since = now;
  }
}

}  // namespace troupe
