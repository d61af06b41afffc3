#include <cmath>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/gateway/agents.hpp>
#include <troupe/engine/gateway/keys.hpp>
#include <troupe/engine/reward/protocol.hpp>
#include <troupe/io/host.hpp>

namespace troupe {
namespace {

using Kind = CallResult::Kind;

// Agents keeps the deadline itself, since waiting for the model does not count.
constexpr double no_deadline = 1e9;

Variables variables_for(const Gateway& gateway, const std::string& key) {
  Variables variables{{"OPENAI_BASE_URL", gateway.url() + "/v1"},
                      {"OPENAI_API_BASE", gateway.url() + "/v1"},
                      {"OPENAI_API_KEY", key},
                      {"ANTHROPIC_BASE_URL", gateway.url()},
                      {"ANTHROPIC_API_KEY", key}};
  // Clients would send even a call on loopback to a proxy, and the key with it.
  std::string direct = environment("no_proxy").empty() ? environment("NO_PROXY") : environment("no_proxy");
  if (direct != "*") direct += (direct.empty() ? "" : ",") + gateway.host();
  variables["no_proxy"] = variables["NO_PROXY"] = direct;
  return variables;
}

}  // namespace

Agents::Agents(const Agent& agent, const Session::Rules& rules, bool needs_score, Episodes& episodes,
               const std::function<void()>& wake)
    : agent_(agent),
      config_(rules.config),
      needs_score_(needs_score),
      episodes_(episodes),
      inbox_(wake),
      gateway_(rules, episodes, wake) {
  if (agent.pool) {
    ProcessPool::Options options = *agent.pool;
    options.notify = inbox_.listener("agent", 0, "");
    pool_.emplace(std::move(options));
  } else {
    programs_.emplace(
        ProgramRuns::Options{config_.agent.command, config_.cluster.timeout_seconds, inbox_.listener("agent", 0, "")});
  }
  news_.events.push_back({.name = "listening", .role = "gateway", .detail = gateway_.url()});
}

void Agents::play(std::int64_t episode) {
  tries_[episode].number = episodes_.task_of(episode).held_out ? -1 : next_number_++;
  start(episode);
}

void Agents::start(std::int64_t episode) {
  Try& own = tries_.at(episode);
  own.starts_at.reset();
  const std::string key = make_key(), &row = episodes_.task_of(episode).fields;
  gateway_.open(episode, key);
  const Variables variables = variables_for(gateway_, key);
  Call call{[this, episode, request = pool_ ? with_member({{"variables", variables}}, "row", row) : row] {
              inbox_.deliver({episode});
              return request;
            },
            no_deadline, [this, episode](CallResult result) { inbox_.deliver({episode, std::move(result)}); }};
  if (pool_) {
    pool_->attempt(std::move(call), own.alone, own.abandon.get_token());
  } else if (const std::string changed = first_change(agent_.sources); !changed.empty()) {
    news_.failure = changed;
  } else if (programs_) {
    programs_->start(std::move(call), variables, own.abandon.get_token());
  }
}

Player::News Agents::take() {
  // The results are taken first, so that the gateway knows of all that their agents did before them.
  auto [deliveries, events, failure] = inbox_.take();
  for (std::string& warning : gateway_.take())
    news_.events.push_back({.name = "warning", .role = "coordinator", .detail = std::move(warning)});
  std::ranges::move(events, std::back_inserter(news_.events));
  for (const auto& [episode, result] : deliveries) {
    if (!tries_.contains(episode)) continue;
    if (result) {
      conclude(episode, *result);
    } else {
      tries_.at(episode).seconds_before = gateway_.session(episode).seconds_away();
    }
  }
  watch_deadlines();
  for (Event& event : news_.events) event.detail = without_keys(event.detail);
  news_.failure = without_keys(news_.failure);
  return std::exchange(news_, {});
}

void Agents::watch_deadlines() {
  constexpr double watch_seconds = 0.05;
  const double now = steady_seconds();
  if (now < next_watch_) return;
  next_watch_ = now + watch_seconds;
  std::vector<std::int64_t> late;
  is_busy_ = false;
  for (auto& [episode, own] : tries_) {
    if (own.starts_at && *own.starts_at <= now) start(episode);
    is_busy_ = is_busy_ || !own.seconds_before || !gateway_.session(episode).is_waiting();
    if (own.seconds_before &&
        gateway_.session(episode).seconds_away() - *own.seconds_before > config_.agent.timeout_seconds)
      late.push_back(episode);
  }
  for (const std::int64_t episode : late) {
    tries_.at(episode).abandon.request_stop();
    fail(episode,
         fmt::format("it took over {} s. If it is only slow, raise agent.timeout_seconds",
                     config_.agent.timeout_seconds),
         /*timed_out=*/true);
  }
}

void Agents::conclude(std::int64_t episode, const CallResult& result) {
  Try& own = tries_.at(episode);
  const std::int64_t retries = config_.agent.retries;
  const bool has_called = episodes_.at(episode).turns() > 0 || gateway_.session(episode).has_met_limit();
  if (result.kind == Kind::answered) return score(episode, pool_ ? result.answer.at("result") : result.answer);
  if (result.kind == Kind::lost && (result.blameless || own.losses++ < retries)) {
    own.alone = own.alone || result.blameless;
    if (programs_) log("lost", result.problem);
    return try_again(episode, 0);
  }
  if (has_called) return fail(episode, result.problem);
  if (result.kind == Kind::failed && own.errors < retries) {
    log("retry", excerpt(result.problem.substr(result.problem.rfind('\n') + 1)));
    return try_again(episode, pause_before_retry(++own.errors));
  }
  news_.failure = fmt::format("the agent failed on row {}, before its first call:\n{}", episodes_.task_of(episode).row,
                              result.problem);
}

void Agents::try_again(std::int64_t episode, double pause_seconds) {
  Try own = std::move(tries_.extract(episode).mapped());
  gateway_.close(episode);
  own.starts_at = steady_seconds() + pause_seconds;
  own.seconds_before.reset();
  tries_.emplace(episodes_.restart(episode), std::move(own));
}

void Agents::score(std::int64_t episode, const Json& answer) {
  if (episodes_.at(episode).turns() == 0) {
    return fail(episode, gateway_.session(episode).has_met_limit()
                             ? "its first call was over a limit, such as agent.max_context_tokens"
                             : "it made no call that the gateway took. Check its base URL and its key");
  }
  Score given;
  try {
    // A program's last line need not be a score.
    if (answer.is_number() || answer.is_boolean() || answer.contains("score")) given = score_from(answer);
  } catch (const InputError& error) {
    return fail(episode, error.what());
  }
  const bool has_score = std::isfinite(given.value);
  if (!has_score && needs_score_) return fail(episode, "it gave no score, and the run has no section reward");
  if (const std::int64_t number = tries_.at(episode).number; number >= 0) streak_.succeeded(number);
  has_succeeded_ = true;
  Ending ending = gateway_.session(episode).ending();
  std::tie(ending.reward, ending.is_scored, ending.details) =
      std::tuple(has_score ? given.value : 0, has_score, given.details);
  ending.details.insert(ending.details.end(), {{"agent/errors", 0}, {"agent/timeouts", 0}});
  end(episode, std::move(ending));
}

void Agents::fail(std::int64_t episode, const std::string& problem, bool timed_out) {
  constexpr std::int64_t logged_failures = 1000, least_first_episodes = 8;
  const std::string cause = fmt::format("row {}: {}", episodes_.task_of(episode).row, problem);
  Ending ending = gateway_.session(episode).ending();
  ending.reward = timed_out ? config_.agent.timeout_score.value_or(NAN) : NAN;
  ending.is_scored = true;
  ending.details = {{"agent/errors", timed_out ? 0.0 : 1.0}, {"agent/timeouts", timed_out ? 1.0 : 0.0}};
  const bool is_left_out = std::isnan(ending.reward);
  if (is_left_out && failures_++ == 0) log("warning", "an episode is left out, since its agent failed on " + cause);
  if (failures_ <= logged_failures) log(timed_out ? "timeout" : "error", cause);

  if (const std::int64_t number = tries_.at(episode).number; number >= 0 && is_left_out) {
    streak_.failed(number, cause);
    // Episodes that fail end sooner than others, so the run waits for all of its first step.
    const std::int64_t first =
        std::max(least_first_episodes, config_.trainer.prompts_per_step * config_.algorithm.group_size);
    first_failures_ += number < first ? 1 : 0;
    if ((first_failures_ == first && !has_succeeded_) || streak_.length() >= std::max(first, FailureStreak::limit))
      news_.failure = fmt::format("the agent has failed in {} episodes in a row. The first was on {}", streak_.length(),
                                  streak_.first_cause());
  }
  end(episode, std::move(ending));
}

void Agents::end(std::int64_t episode, Ending ending) {
  ending.details.push_back(
      {"agent/seconds", gateway_.session(episode).seconds_away() - tries_.at(episode).seconds_before.value_or(0)});
  tries_.erase(episode);
  gateway_.close(episode);
  episodes_.end(episode, std::move(ending));
}

void Agents::log(const char* name, std::string text) {
  news_.events.push_back({.name = name, .role = "agent", .detail = std::move(text)});
}

}  // namespace troupe
