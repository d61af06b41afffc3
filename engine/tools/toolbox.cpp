#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/tools/toolbox.hpp>

namespace troupe {
namespace {

using Kind = CallResult::Kind;
using Job = ToolEpisode::Job;

// Other episodes' crashes use up none of a call's retries, but a program may also end after each answer.
constexpr std::int64_t max_losses = 1000;
constexpr std::int64_t failures_to_warn = 16;

}  // namespace

Toolbox::Toolbox(const ToolEpisode::Rules& rules, Episodes& episodes, std::function<void()> wake)
    : rules_(rules),
      settings_(rules.config.tools),
      episodes_(episodes),
      inbox_(std::move(wake)),
      own_(rules.tools.own, rules.tools.own.empty() ? 0 : settings_.workers) {
  for (auto [host, options] : rules.tools.pools) {
    options.notify = inbox_.listener("tool", std::ssize(pools_) * settings_.workers, "");
    pools_.try_emplace(host, std::move(options));
  }
}

void Toolbox::play(std::int64_t episode) { begin(episode, 0); }

void Toolbox::begin(std::int64_t episode, std::int64_t restarts) {
  games_.emplace(episode, Game{{rules_, episodes_.task_of(episode), episodes_.sample_of(episode)}, restarts});
  advance(episode);
}

void Toolbox::advance(std::int64_t episode) {
  ToolEpisode& game = games_.at(episode).episode;
  if (game.job() == nullptr && !game.has_stopped()) {
    if (const std::optional<Sampling> sampling = game.begin_turn(episodes_.at(episode))) {
      const std::int64_t turn = episodes_.at(episode).turns() - 1;
      return episodes_.ask(episode, turn, *sampling, [this, &game, episode, turn](const Generated&) {
        game.end_turn(episodes_.at(episode).completion_of(turn));
        advance(episode);
      });
    }
  }
  if (game.job() != nullptr) return start(episode, *game.job());
  if (!game.flaw().empty()) {
    const std::string cause = fmt::format("row {}: {}", episodes_.task_of(episode).row, game.flaw());
    if (!std::exchange(has_warned_of_flaw_, true))
      news_.events.push_back({.name = "warning", .role = "tool", .detail = "an episode is left out, on " + cause});
    count_failure(games_.at(episode).job_number, cause);
  }
  for (auto& [host, instance] : games_.at(episode).instances) discard(host, instance);
  episodes_.end(episode, game.ending());
  games_.erase(episode);
}

void Toolbox::start(std::int64_t episode, const Job& job) {
  Game& game = games_.at(episode);
  game.job_number = next_job_++;
  Json request = job.request;
  std::shared_ptr<ProcessPool::Session> session;
  if (job.where.stateful) {
    Instance& instance = game.instances[job.where.host];
    if (!instance.session)
      instance = {next_instance_++, ProcessPool::new_session(/*alone=*/game.losses > 0), std::move(instance.history)};
    if (instance.replayed < instance.history.size()) request = instance.history[instance.replayed].first;
    request["episode"] = instance.id;
    session = instance.session;
  }
  ++open_jobs_;
  send(job.where.host, with_member(request, "row", episodes_.task_of(episode).fields), std::move(session),
       [this, episode](CallResult result) { inbox_.deliver({episode, std::move(result)}); });
}

void Toolbox::send(Host host, std::string request, std::shared_ptr<ProcessPool::Session> session,
                   std::function<void(CallResult)> done) {
  Call call{[text = std::move(request)] { return text; }, settings_.timeout_seconds, std::move(done)};
  if (host == Host::own) return own_.call(std::move(call));
  pools_.at(host).call(std::move(call), std::move(session));
}

void Toolbox::discard(Host host, Instance& instance) {
  if (!instance.session) return;
  send(host, to_text({{"episode", instance.id}, {"end", true}, {"discard", true}}), std::move(instance.session),
       [](const CallResult&) {});
}

Player::News Toolbox::take() {
  auto [deliveries, events, failure] = inbox_.take();
  std::ranges::move(events, std::back_inserter(news_.events));
  for (const auto& [episode, result] : deliveries) {
    --open_jobs_;
    const Game& game = games_.at(episode);
    const std::int64_t row = episodes_.task_of(episode).row;
    if (result.kind == Kind::failed) {
      news_.failure = fmt::format("a tool failed on row {}:\n{}", row, result.problem);
      break;
    }
    // A lost call is made again, and the start and the end of an instance are no calls of the model's.
    const Job& job = *game.episode.job();
    if ((job.kind == Job::Kind::call || job.kind == Job::Kind::user) && result.kind != Kind::lost) {
      if (result.kind == Kind::answered && result.answer.value("failed", Json()) != true) {
        streak_.succeeded(game.job_number);
      } else {
        count_failure(game.job_number,
                      fmt::format("{} on row {}: {}", to_text(job.request.value("name", "the user")), row,
                                  excerpt(result.kind == Kind::answered ? output_of(result.answer) : result.problem)));
      }
    }
    record(episode, result);
  }
  return std::exchange(news_, {});
}

void Toolbox::count_failure(std::int64_t number, const std::string& cause) {
  streak_.failed(number, cause);
  const std::string text = fmt::format("the last {} calls of the tools have failed. The first was {}", streak_.length(),
                                       streak_.first_cause());
  if (streak_.length() >= FailureStreak::limit && news_.failure.empty()) news_.failure = text;
  if (streak_.length() >= failures_to_warn && !std::exchange(has_warned_, true))
    news_.events.push_back({.name = "warning", .role = "tool", .detail = text});
}

void Toolbox::record(std::int64_t episode, const CallResult& result) {
  Game& game = games_.at(episode);
  if (const Job& job = *game.episode.job(); job.where.stateful) {
    Instance& instance = game.instances.at(job.where.host);
    const bool replays = instance.replayed < instance.history.size();
    if (result.kind != Kind::answered) {
      discard(job.where.host, instance);
      if (!result.blameless) ++game.faults;
      const bool may_retry = game.faults <= settings_.retries && ++game.losses <= max_losses;
      if (may_retry && (replays || result.kind == Kind::lost)) return advance(episode);
    } else if (replays) {
      return result.answer == instance.history[instance.replayed++].second ? advance(episode) : restart(episode);
    } else if (job.kind == Job::Kind::end) {
      instance = {};
    } else {
      ++instance.replayed;
      instance.history.emplace_back(job.request, result.answer);
    }
  }
  game.losses = game.faults = 0;
  game.episode.record(result);
  advance(episode);
}

void Toolbox::restart(std::int64_t episode) {
  Game& game = games_.at(episode);
  if (game.restarts == settings_.retries) {
    game.episode.give_up();
    return advance(episode);
  }
  for (auto& [host, instance] : game.instances) discard(host, instance);
  const std::int64_t restarts = games_.extract(episode).mapped().restarts;
  begin(episodes_.restart(episode), restarts + 1);
}

}  // namespace troupe
