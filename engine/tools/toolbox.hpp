#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <tuple>

#include <troupe/engine/config/sections/tools.hpp>
#include <troupe/engine/reward/inbox.hpp>
#include <troupe/engine/reward/streak.hpp>
#include <troupe/engine/tools/dialogue.hpp>
#include <troupe/engine/tools/own_tools.hpp>
#include <troupe/engine/tools/tools.hpp>

namespace troupe {

/// Answers the turns of many episodes at once. One thread uses it, and no method blocks. The staleness bound limits the
/// episodes that it holds.
///
/// The calls of one episode run in their order. If its instance is lost with a process, a new one is brought to the
/// same state by making those calls again. If that gives other answers, the episode goes back to the end of its first
/// turn, which is the last token that no instance has had a part in.
class Toolbox {
 public:
  using Done = std::function<void(Reply)>;

  struct News {
    /// Of the role "tool", without a time.
    std::vector<Event> events;
    /// Why the run cannot go on; empty if it can.
    std::string failure;
  };

  /// The first three must outlive it. `wake` is called, from any thread, when take() has something to do.
  Toolbox(const Tools& tools, const Dialogue& dialogue, const ToolsConfig& settings, std::function<void()> wake);
  Toolbox(const Toolbox&) = delete;
  Toolbox& operator=(const Toolbox&) = delete;

  /// `done` is called from this or from take(), unless the prompt is issued again before.
  void submit(Turn turn, Done done);
  News take();
  /// Whether any turn waits for its reply. One whose prompt was issued again does not.
  bool is_busy() const { return !open_turns_.empty(); }

  std::size_t episodes() const { return episodes_.size(); }

 private:
  using Host = Tools::Host;
  /// The prompt, as held_out, step, epoch and row; the id of its task; the sample.
  using Key = std::tuple<std::array<std::int64_t, 4>, std::int64_t, std::int64_t>;

  /// What one host keeps for an episode.
  struct Instance {
    std::int64_t id = 0;
    /// Null before the first call, and after a loss.
    std::shared_ptr<ProcessPool::Session> session;
    /// The calls that were answered, with their answers, and how many of them `session` has had.
    std::vector<std::pair<Json, Json>> history;
    std::size_t replayed = 0;
  };

  /// A call, or the end of an instance.
  struct Job {
    Tools::Entry where;
    Json request;
    /// Of its instance: all, and those that it may have caused.
    std::int64_t losses = 0, faults = 0;
    /// Calls are numbered as they start.
    std::int64_t number = 0;
  };

  struct Episode {
    Turn turn, first_turn;
    Done done;
    std::deque<Job> jobs;
    std::map<Host, Instance> instances;
    /// The outputs are those of this turn so far: as the model is to see them, and as the reward is.
    Json messages = Json::array(), outputs = Json::array(), kept_outputs = Json::array();
    std::int64_t turns = 0, calls = 0, errors = 0, timeouts = 0;
    double reward = 0;
    /// For the reward: what each call gave, and what the instances held at the end.
    Json call_rewards = Json::array(), state = Json::object();
    /// Set once only the instances are left to end.
    Stop stop = Stop::none;
    /// How often it has gone back, and what the next Reply has to tell the sampler of that.
    std::int64_t restarts = 0, rewind_to = 0;
  };

  struct Delivery {
    Key key;
    CallResult result;
  };

  void forget_earlier_issues(const Key& key);
  /// Makes jobs of the turn's calls, or ends the episode.
  void take_turn(Episode& episode, Turn turn) const;
  void restart(Episode& episode);
  /// Warns when the calls of the tools keep failing, and then fails the run.
  void watch(const Episode& episode, const CallResult& result, News& news);
  void end(Episode& episode, Stop stop) const;
  /// Starts the next job, or replies.
  void advance(const Key& key);
  void start(const Key& key, Episode& episode);
  void record(Episode& episode, const CallResult& result);
  void add_output(Episode& episode, std::string text, bool failed, const Json& list = nullptr) const;
  Reply last_reply(const Episode& episode) const;
  void discard(Host host, Instance& instance);
  void send(Host host, std::string request, std::shared_ptr<ProcessPool::Session> session,
            std::function<void(CallResult)> done);

  const Tools& tools_;
  const Dialogue& dialogue_;
  const ToolsConfig& settings_;
  std::map<Key, Episode> episodes_;
  std::set<Key> open_turns_;
  std::int64_t next_instance_ = 0, next_call_ = 0;
  FailureStreak streak_;
  bool has_warned_ = false;
  Inbox<Delivery> inbox_;
  // Last, so that they have ended before the inbox does.
  std::map<Host, ProcessPool> pools_;
  OwnTools own_;
};

}  // namespace troupe
