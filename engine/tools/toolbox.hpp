#pragma once

#include <functional>
#include <map>
#include <memory>

#include <troupe/engine/episodes/player.hpp>
#include <troupe/engine/reward/inbox.hpp>
#include <troupe/engine/reward/streak.hpp>
#include <troupe/engine/tools/own_tools.hpp>
#include <troupe/engine/tools/tool_episode.hpp>

namespace troupe {

/// Plays episodes with the run's tools, and keeps the processes and threads that those run in.
///
/// The calls of one episode run in their order. If its instance is lost with a process, a new one is brought to the
/// same state by making those calls again. If that gives other answers, the episode starts over.
class Toolbox final : public Player {
 public:
  /// `episodes` must outlive it. `wake` is called, from any thread, when take() has something to do.
  Toolbox(const ToolEpisode::Rules& rules, Episodes& episodes, std::function<void()> wake);

  void play(std::int64_t episode) override;
  News take() override;
  bool is_busy() const override { return open_jobs_ > 0; }

 private:
  using Host = Tools::Host;

  /// What one host keeps for an episode.
  struct Instance {
    std::int64_t id = 0;
    /// It is null before the first call, and after a loss.
    std::shared_ptr<ProcessPool::Session> session;
    /// These are the calls that were answered, with their answers, and how many of them `session` has had.
    std::vector<std::pair<Json, Json>> history;
    std::size_t replayed = 0;
  };

  struct Game {
    ToolEpisode episode;
    std::int64_t restarts = 0;
    std::map<Host, Instance> instances;
    /// These count the instances that the current job has lost: all, and those that it may have caused.
    std::int64_t losses = 0, faults = 0;
    /// Jobs are numbered as they start.
    std::int64_t job_number = 0;
  };

  struct Delivery {
    std::int64_t episode;
    CallResult result;
  };

  void begin(std::int64_t episode, std::int64_t restarts);
  /// Starts the episode's next job or turn, or ends it.
  void advance(std::int64_t episode);
  void start(std::int64_t episode, const ToolEpisode::Job& job);
  /// Hands the episode the result, unless its instance is being rebuilt, and goes on.
  void record(std::int64_t episode, const CallResult& result);
  void restart(std::int64_t episode);
  /// Warns when the tools keep failing, and then fails the run.
  void count_failure(std::int64_t number, const std::string& cause);
  void discard(Host host, Instance& instance);
  void send(Host host, std::string request, std::shared_ptr<ProcessPool::Session> session,
            std::function<void(CallResult)> done);

  ToolEpisode::Rules rules_;
  const ToolsConfig& settings_;
  Episodes& episodes_;
  std::map<std::int64_t, Game> games_;
  std::int64_t next_instance_ = 0, next_job_ = 0, open_jobs_ = 0;
  FailureStreak streak_;
  bool has_warned_ = false, has_warned_of_flaw_ = false;
  News news_;
  Inbox<Delivery> inbox_;
  // They come last, so that they have ended before the inbox does.
  std::map<Host, ProcessPool> pools_;
  OwnTools own_;
};

}  // namespace troupe
