#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/cluster/restarts.hpp>
#include <troupe/engine/cluster/roster.hpp>
#include <troupe/engine/schedule/failure.hpp>
#include <troupe/engine/trajectory/records.hpp>

namespace troupe {

/// Keeps a process in each place of a job, within cluster.max_restarts. The table of roles says whether a worker is
/// replaced alone, or as the trainers are: together, between one coordinator and the next. The ranks of one sampler
/// are replaced together too.
///
/// A process that replaces another has a higher incarnation number, and messages from the older one are ignored.
///
/// A seat is the index of a place. Samplers beyond those of the config get further ones, and are not replaced.
class Supervisor {
 public:
  /// No call may come back into the supervisor.
  class Post {
   public:
    virtual ~Post() = default;
    /// Starts a process. It is called only for the places that process 0 starts, since the others have a parent that
    /// does.
    virtual void start(std::size_t seat, std::int64_t incarnation) = 0;
    /// Has its process start a role under the present coordinator, in place of any that it has.
    virtual void welcome(std::size_t seat) = 0;
    /// Ends any process that is there.
    virtual void dismiss(std::size_t seat, const std::string& why) = 0;
    virtual void to_coordinator(const Failed& failed) = 0;
    /// Logs an event, which has no time yet.
    virtual void log(Event event) = 0;
  };

  /// All three arguments must outlive the supervisor, which begins closed.
  Supervisor(const RunConfig& config, const Placement& placement, Post& post);

  /// Tells the supervisor that there is a new coordinator.
  void open(double now);
  /// Tells the supervisor that the coordinator is stopping. No process is started or welcomed until the next one.
  void close() { is_open_ = false; }
  /// Call it often, and after admit().
  void tick(double now);

  /// Admits a process and returns its seat. Throws InputError if the process has been replaced, or the job has no such
  /// place.
  std::size_t admit(const Hello& hello, double now);
  /// Notes that a process that was admitted has ended, fallen silent or failed. One that was replaced since is ignored.
  void lose(const Failed& failed, double now);
  /// Notes that a process that was started has ended with this status, as Subprocess gives it.
  void ended(std::size_t seat, std::int64_t incarnation, int status, const std::string& how, double now);
  /// Restarts the trainers after a coordinator has ended for `cause`. If the job has to end instead, it returns why.
  std::optional<Failed> restart_trainers(const Failed& cause, double now);

  /// Ends the job.
  void give_up(Failed failed);

  const Place& place(std::size_t seat) const { return seats_.at(seat).place; }
  bool has_joined(std::size_t seat) const { return seats_.at(seat).state >= State::waiting; }

 private:
  enum class State : std::uint8_t { left, due, starting, waiting, working };

  struct Seat {
    Place place;
    State state = State::due;
    /// No process of an older incarnation is admitted.
    std::int64_t incarnation = 0;
    /// It came from the last process that was admitted.
    std::optional<Hello> hello;
    double missing_since = 0, start_at = 0, pause_seconds = 0;
    /// A process that is started here may take this long to join.
    double patience_seconds = 0;

    Restarts restarts;
  };

  std::size_t find(const std::string& role, std::int64_t rank) const;
  bool restarts_together(const std::string& role) const;
  Restarts& restarts_of(Seat& seat) { return restarts_together(seat.place.role) ? trainer_restarts_ : seat.restarts; }
  /// Ends the processes of the other ranks of that seat's sampler, if it is one of several.
  void vacate_other_ranks(std::size_t index, double now);
  void try_again(std::size_t index, const Failed& failed, double now);
  void vacate(std::size_t index, const std::string& why, double now);
  /// Counts a restart, and gives up if they are used up.
  void count(Restarts& restarts, const Failed& cause);

  void log(const char* name, const Failed& about, std::string detail);
  Failed describe_missing(Seat& overdue);

  const RunConfig& config_;
  const Placement& placement_;
  Post& post_;
  RoleTable roles_;
  std::vector<Seat> seats_;
  Restarts trainer_restarts_;
  std::set<std::string> hosts_{host_name()};
  bool is_open_ = false;
  std::optional<Failed> given_up_;
};

}  // namespace troupe
