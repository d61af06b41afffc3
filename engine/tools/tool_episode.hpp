#pragma once

#include <deque>

#include <troupe/engine/episodes/episodes.hpp>
#include <troupe/engine/tools/dialogue.hpp>
#include <troupe/engine/tools/tools.hpp>

namespace troupe {

struct RunConfig;

/// The rules of one episode with tools: what the model is shown, what the tools are asked, and when it ends. It waits
/// for nothing itself. While it has a job, that comes next; then a turn of the model, until it has ended.
class ToolEpisode {
 public:
  /// A request to one host.
  struct Job {
    enum class Kind : std::uint8_t { reset, call, user, end };

    Kind kind;
    Tools::Entry where;
    Json request;
  };

  /// What all episodes of a run go by. Its parts must outlive them.
  struct Rules {
    const Tools& tools;
    const Dialogue& dialogue;
    const RunConfig& config;
    /// A prompt with its observation may have at most this many tokens.
    std::int64_t prompt_limit;
  };

  ToolEpisode(const Rules& rules, const Task& task, std::int64_t sample);

  /// Returns the next job, or null if there is none.
  const Job* job() const { return jobs_.empty() ? nullptr : &jobs_.front(); }
  /// Takes the result of that job, which is final.
  void record(const CallResult& result);

  /// Begins the model's next turn, and returns how to sample it. If there is no room, it ends and returns nothing.
  std::optional<Sampling> begin_turn(Episode& episode);
  void end_turn(const Trajectory& completion);

  /// Ends it without a reward, which leaves its sample out.
  void give_up();
  bool has_stopped() const { return stop_ != Stop::none; }
  /// It says why the episode has had no turn, or is empty.
  const std::string& flaw() const { return flaw_; }
  Ending ending() const;

 private:
  std::vector<std::int32_t> first_prompt();
  std::vector<std::int32_t> next_prompt(const Episode& episode) const;
  void stop(Stop why);
  void add_output(std::string text, bool failed, const Json& list = nullptr);
  void skip_unknown_tools();

  const Rules* rules_;
  const Task* task_;
  std::int64_t sample_;
  /// It has the prompt's messages, and the row's variables for the template.
  Chat opening_;
  std::string observation_, flaw_;
  std::deque<Job> jobs_;
  /// The outputs are those of this turn so far: as the model is to see them, and as the reward is.
  Json messages_ = Json::array(), outputs_ = Json::array(), kept_outputs_ = Json::array();
  /// The limit is on the prompt and all that follows it.
  std::int64_t token_limit_ = 0, turns_ = 0, calls_ = 0, errors_ = 0, timeouts_ = 0;
  double reward_ = 0;
  bool is_given_up_ = false;
  /// The reward gets what each call gave, and what the instances held at the end.
  Json call_rewards_ = Json::array(), state_ = Json::object();
  /// `stop_` is set once only the instances are left to end.
  Stop stop_ = Stop::none, last_turn_stop_ = Stop::none;
};

/// Returns the `output` of a host's answer as text.
std::string output_of(const Json& answer);

}  // namespace troupe
