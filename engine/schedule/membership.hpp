#pragma once

#include <cmath>
#include <map>
#include <vector>

#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/schedule/orders.hpp>

namespace troupe {

/// The workers that have joined one coordinator, how far they have come, and the answers that they owe. Each of the
/// first three calls says whether it has changed anything, which word from a worker that was replaced never does.
class Membership {
 public:
  enum class State : std::uint8_t { absent, joined, ready, gone };

  /// `roles` must outlive it.
  explicit Membership(const RoleTable& roles) : roles_(roles) {}

  bool add(const Joined& joined) { return raise(joined.role, joined.rank, joined.incarnation, State::joined); }
  bool count(const Ready& ready) { return raise(ready.role, ready.rank, ready.incarnation, State::ready); }
  bool remove(const Failed& failed) { return raise(failed.role, failed.rank, failed.incarnation, State::gone); }

  /// Returns the workers of a role that have come this far, and are not gone.
  std::vector<std::int64_t> ranks(const std::string& role, State at_least = State::joined) const;
  /// Whether all workers that the table has of this kind have come this far.
  bool has_all(RoleKind kind, State at_least) const;
  bool has_all() const;

  void asked(const std::string& role, std::int64_t rank, double now);
  void answered(const Answered& answer, double now);
  bool is_owed_by(RoleKind kind) const;
  /// Returns a failure for each worker that has owed an answer for longer than its role's deadline, or than
  /// `at_most` seconds.
  std::vector<Failed> overdue(double now, double at_most = HUGE_VAL) const;
  /// Call it after this process was suspended, which is no worker's fault.
  void restart_deadlines(double now);

 private:
  struct Member {
    std::int64_t incarnation = 0;
    State state = State::absent;
    std::int64_t owed = 0;
    double quiet_since = 0;
  };

  /// Moves a worker on, and never back.
  bool raise(const std::string& role, std::int64_t rank, std::int64_t incarnation, State state);

  const RoleTable& roles_;
  /// The keys are the role and the rank.
  std::map<std::string, std::map<std::int64_t, Member>> members_;
};

}  // namespace troupe
