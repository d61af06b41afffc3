#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <variant>

#include <troupe/engine/episodes/episode.hpp>
#include <troupe/engine/trajectory/generation.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

/// How an episode has ended.
struct Ending {
  Stop stop = Stop::agent;
  /// It is the conversation of the last turn. Its first `opening` messages precede all that the model has said.
  Json messages = Json::array();
  std::size_t opening = 0;
  /// These go into the Trajectory.
  double reward = 0;
  bool is_scored = false;
  std::string notes;
  std::vector<Figure> details;
};

/// Keeps the episodes of all groups in flight, for whoever plays them, and takes their calls to the samplers.
///
/// A group's episodes start once its sampler hosts it. A sampler is only a cache: when the coordinator gives the task
/// to another, the episodes go on there, and the calls that were open are made again. No method calls back into the
/// caller, except that receive() completes a call.
class Episodes {
 public:
  /// The orders to one sampler must keep their order.
  using ToSampler = std::function<void(std::int64_t rank, std::variant<Task, Generate, Forget, Cancel> order)>;
  /// It gets the answer without its completion, which is in the Episode by then.
  using Done = std::function<void(Generated answer)>;

  /// At most `capacity` episodes of hosted tasks are played at once. `seed` is the run's.
  Episodes(std::int64_t capacity, std::int64_t seed, ToSampler to_sampler)
      : capacity_(capacity), seed_(seed), to_sampler_(std::move(to_sampler)) {}

  void assign(const Assignment& assignment);
  void cancel(Cancel cancel);
  void receive(Hosting hosting);
  void receive(Generated answer);
  /// Returns the groups that are finished, and whose samplers have given up their pages.
  std::vector<Group> take_finished() { return std::exchange(finished_, {}); }

  /// Returns the id of an episode that is to be played now. The caller owes it an end().
  std::optional<std::int64_t> start_next();
  Episode& at(std::int64_t episode) { return playing_.at(episode).episode; }
  const Task& task_of(std::int64_t episode) const { return groups_.at(playing_.at(episode).index).group.task; }
  std::int64_t sample_of(std::int64_t episode) const { return playing_.at(episode).sample; }
  /// Samples the completion of a turn that has begun. Its draws follow from its place in the run, unless it has a
  /// `seed`.
  void ask(std::int64_t episode, std::int64_t turn, Sampling sampling, Done done,
           std::optional<std::int64_t> seed = {});
  /// Drops the turn, and cancels its call if that is open.
  void drop(std::int64_t episode, std::int64_t turn);
  /// Forgets all that the episode has done, and returns its new id.
  std::int64_t restart(std::int64_t episode);
  void end(std::int64_t episode, Ending ending);

 private:
  struct OpenGroup {
    /// Its task has the id -1 while no sampler has it.
    Group group;
    std::int64_t sampler = 0, started = 0, ended = 0;
    bool is_hosted = false;
    std::set<std::int64_t> playing;
    /// These are each sample's conversation, and how many of its messages are the opening.
    std::vector<std::pair<Json, std::size_t>> conversations;
  };
  struct OpenCall {
    std::int64_t turn, seed;
    Sampling sampling;
    Done done;
  };
  struct Playing {
    std::int64_t index, sample;
    Episode episode;
    std::map<std::int64_t, OpenCall> calls;
  };

  OpenGroup* find(std::int64_t task);
  void set_hosted(OpenGroup& open, bool is_hosted);
  std::int64_t begin(OpenGroup& open, std::int64_t sample);
  /// Ends its calls, and frees its pages.
  Playing remove(std::int64_t episode);
  void send(std::int64_t episode, std::int64_t call);
  void finish(OpenGroup& open);

  std::int64_t capacity_, seed_;
  ToSampler to_sampler_;
  /// They go by their tasks' indices, which stay the same from one issue to the next.
  std::map<std::int64_t, OpenGroup> groups_;
  std::map<std::int64_t, std::int64_t> index_of_task_, episode_of_call_;
  /// These are the step and the index of each hosted group with an episode that has not started.
  std::set<std::pair<std::int64_t, std::int64_t>> startable_;
  std::map<std::int64_t, Playing> playing_;
  std::vector<Group> finished_;
  /// Episodes that wait for a new sampler do not count, since that may first need others to end.
  std::int64_t hosted_playing_ = 0;
  std::int64_t next_episode_ = 0, next_call_ = 0;
};

}  // namespace troupe
