#pragma once

#include <troupe/engine/episodes/player.hpp>
#include <troupe/engine/gateway/agent.hpp>
#include <troupe/engine/gateway/gateway.hpp>
#include <troupe/engine/reward/streak.hpp>
#include <troupe/io/calls/program_runs.hpp>

namespace troupe {

/// Plays episodes with the run's agent, which calls back through a Gateway.
///
/// An episode is played again if its process is lost, or if its agent fails before its first call. A later failure may
/// be the model's doing, and so only leaves the sample out.
class Agents final : public Player {
 public:
  /// `agent` and `episodes` must outlive it. With `needs_score`, nothing else scores an episode.
  Agents(const Agent& agent, const Session::Rules& rules, bool needs_score, Episodes& episodes,
         const std::function<void()>& wake);

  void play(std::int64_t episode) override;
  News take() override;
  bool is_busy() const override { return is_busy_; }

 private:
  struct Try {
    /// Training episodes are numbered as they first start.
    std::int64_t number = -1;
    std::int64_t losses = 0, errors = 0;
    /// It has shared a process that was lost. Only on its own can it be blamed.
    bool alone = false;
    /// It is set while the try waits for its start.
    std::optional<double> starts_at;
    /// It is set once the agent has the episode, to what the session has counted by then.
    std::optional<double> seconds_before;
    std::stop_source abandon;
  };
  struct Delivery {
    std::int64_t episode;
    /// It is unset for the word that the agent has got the episode.
    std::optional<CallResult> result;
  };

  void start(std::int64_t episode);
  void conclude(std::int64_t episode, const CallResult& result);
  void score(std::int64_t episode, const Json& answer);
  void try_again(std::int64_t episode, double pause_seconds);
  /// Leaves the sample out unless it has a `score`, and fails the run if all episodes fare so.
  void fail(std::int64_t episode, const std::string& problem, bool timed_out = false);
  void end(std::int64_t episode, Ending ending);
  void watch_deadlines();
  void log(const char* name, std::string text);

  const Agent& agent_;
  const RunConfig& config_;
  bool needs_score_;
  Episodes& episodes_;
  std::map<std::int64_t, Try> tries_;
  std::int64_t next_number_ = 0, first_failures_ = 0, failures_ = 0;
  bool has_succeeded_ = false, is_busy_ = false;
  double next_watch_ = 0;
  FailureStreak streak_;
  News news_;
  Inbox<Delivery> inbox_;
  Gateway gateway_;
  // They come last, so that they have ended before the inbox does.
  std::optional<ProcessPool> pool_;
  std::optional<ProgramRuns> programs_;
};

}  // namespace troupe
