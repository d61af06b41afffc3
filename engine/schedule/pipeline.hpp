#pragma once

#include <functional>
#include <map>
#include <set>
#include <variant>

#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/schedule/orders.hpp>
#include <troupe/engine/schedule/worker_loads.hpp>

namespace troupe {

/// Takes each group from role to role: a sampler, unless it is finished already, and then each stage that is for it.
///
/// Every group comes back here between two roles, and each time it goes out with a new id. So whatever a lost worker
/// held goes to another of its role, and an answer that comes late or twice is ignored. A stage's worker holds two
/// groups at a time, and the rest wait here, the oldest step first.
class Pipeline {
 public:
  /// A sampler gets a Task or a Cancel, and a stage a Group.
  using Order = std::variant<Task, Cancel, Group>;
  using Post = std::function<void(const std::string& role, std::int64_t rank, Order order)>;

  /// `config` must outlive it. It has no workers yet.
  Pipeline(const RunConfig& config, const RoleTable& roles, Post post);

  /// These two ignore a role that groups do not pass. What a worker held when it is removed waits for another.
  void add_worker(const std::string& role, std::int64_t rank);
  void remove_worker(const std::string& role, std::int64_t rank);

  /// The task's index names the group until it is finished.
  void add(Group group);
  /// Takes the answer of a sampler or a stage.
  void receive(Group group);
  /// Gives the groups that wait to the workers that have room.
  void dispatch(double now, bool is_training_over);
  std::vector<Group> take_finished() { return std::exchange(finished_, {}); }
  std::size_t size() const { return entries_.size(); }

  /// The trainers wait for this step from now on. Its groups' deadlines count from here at the earliest.
  void await_step(std::int64_t step, double now);
  /// Starts over with each training group that the step has waited for past its deadline, and returns a sentence on
  /// each. Throws after three tries.
  std::vector<std::string> reissue_overdue(double now);
  /// Starts over with all groups that the step or a pass waits for, unless one has had three tries.
  std::vector<std::string> reissue_awaited();
  /// Says in words which group the step waits for. It is empty if there is none.
  std::string waiting_for() const;

 private:
  struct Station {
    RoleSpec role;
    WorkerLoads workers;
    /// These are the step and the index of each group that has no worker.
    std::set<std::pair<std::int64_t, std::int64_t>> waiting;
  };
  struct Entry {
    /// `group` is what the next worker gets, and `start` is what add() was given.
    Group start, group;
    std::size_t station = 0;
    std::optional<std::int64_t> worker, slow_sampler;
    std::int64_t id = 0;
    double issued = 0;
    int misses = 0;
  };

  Station* find(const std::string& role);
  /// Queues the group at the first station from this one on that is for it, or else finishes it.
  void move_on(Entry& entry, std::size_t station);
  void issue(Entry& entry, std::int64_t worker, double now);
  /// Takes the entry from its worker.
  void recall(Entry& entry);
  std::string start_over(Entry& entry, std::string_view why);
  /// Whether the step waits for it at a sampler or the reward. A stage's worker has a deadline of its own.
  bool can_be_late(const Entry& entry) const;
  /// Whether the current step cannot end without it.
  bool is_awaited(const Entry& entry) const;
  /// Returns the name of the entry's worker, such as "rollout worker 2".
  std::string holder_of(const Entry& entry) const;

  const RunConfig& config_;
  Post post_;
  std::vector<Station> stations_;
  /// The key is the task's index.
  std::map<std::int64_t, Entry> entries_;
  std::map<std::int64_t, std::int64_t> index_of_id_;
  std::vector<Group> finished_;
  std::int64_t next_id_ = 0, step_ = 0;
  double step_started_ = 0;
};

}  // namespace troupe
