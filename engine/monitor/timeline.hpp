#pragma once

#include <map>
#include <optional>
#include <string>

#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/trajectory/records.hpp>

namespace troupe {

/// One stretch of one actor's work, in Unix seconds.
struct Span {
  std::string track, name;
  double begin = 0, end = 0;
  std::int64_t version = -1;
};

/// Returns a track's name, such as "trainer 0".
std::string track_of(const std::string& role, std::int64_t rank);

/// Seconds for which each role was busy: the mean over its actors.
struct BusySeconds {
  /// It has a figure for each role of the table, under its name.
  std::vector<Figure> roles;
  double checkpoint = 0;

  /// `before` may be empty.
  BusySeconds operator-(const BusySeconds& before) const;
};

/// Follows what each actor is doing.
class Timeline {
 public:
  /// Workers beyond those of the table count once they have been at work.
  explicit Timeline(const RoleTable& roles, bool has_gateway = false);

  /// Returns the span that this ends.
  std::optional<Span> note(const Doing& doing);
  /// Forgets an idle actor that has left for good.
  void forget(const std::string& role, std::int64_t rank) { teams_[role].actors.erase(rank); }
  /// Ends all open spans, and returns them.
  std::vector<Span> close(double now);
  /// Returns the busy seconds so far, including work that goes on. No figure ever falls.
  BusySeconds busy(double now);

 private:
  struct Actor {
    Doing doing;
    double counted_until = 0;
  };

  struct Team {
    std::int64_t size = 1;
    std::map<std::int64_t, Actor> actors;
    double busy_seconds = 0;

    void count(Actor& actor, double until);
  };

  std::vector<std::string> roles_;
  std::map<std::string, Team> teams_;
};

}  // namespace troupe
