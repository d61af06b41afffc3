#include <cmath>
#include <ranges>
#include <set>

#include <fmt/ranges.h>

#include <troupe/engine/tools/toolbox.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

using Kind = CallResult::Kind;

// Other episodes' crashes use up none of a call's retries, but a program may also end after each answer.
constexpr std::int64_t max_losses = 1000;
constexpr std::int64_t failures_to_warn = 16;

/// The row goes in as text, so that an integer of any length stays what it is.
std::string with_row(const Json& request, std::string_view row) {
  std::string text = to_text(request);
  text.pop_back();
  return text += fmt::format(R"(,"row":{}}})", row.empty() ? "{}" : row);
}

std::string text_of(const Json& output) { return output.is_string() ? output.get<std::string>() : to_text(output); }

}  // namespace

Toolbox::Toolbox(const Tools& tools, const Dialogue& dialogue, const ToolsConfig& settings, std::function<void()> wake)
    : tools_(tools),
      dialogue_(dialogue),
      settings_(settings),
      inbox_(std::move(wake)),
      own_(tools.own, tools.own.empty() ? 0 : settings.workers) {
  for (auto [host, options] : tools.pools) {
    options.notify = inbox_.listener("tool", std::ssize(pools_) * settings.workers, "");
    pools_.try_emplace(host, std::move(options));
  }
}

void Toolbox::submit(Turn turn, Done done) {
  const Task& task = turn.task;
  const Key key{{task.held_out ? 1 : 0, task.step, task.epoch, task.row}, task.id, turn.sample};
  forget_earlier_issues(key);
  Episode& episode = episodes_[key];
  if (episode.messages.empty()) episode.first_turn = turn;
  episode.done = std::move(done);
  open_turns_.insert(key);
  take_turn(episode, std::move(turn));
  advance(key);
}

void Toolbox::take_turn(Episode& episode, Turn turn) const {
  auto [content, calls] = dialogue_.parse(turn);
  calls.resize(std::min(std::ssize(calls), settings_.max_calls));
  Json& message = episode.messages.emplace_back(Json{{"role", "assistant"}, {"content", std::move(content)}});
  for (auto& [name, arguments] : calls) {
    const Json call{{"name", name}, {"arguments", std::move(arguments)}};
    message["tool_calls"].push_back({{"type", "function"}, {"function", call}});
    const auto tool = tools_.by_name.find(name);
    episode.jobs.push_back({tool == tools_.by_name.end() ? Tools::Entry() : tool->second, call});
  }
  episode.turn = std::move(turn);
  if (calls.empty() || episode.turn.stop == Stop::length) {
    end(episode, episode.turn.stop);
  } else if (episode.turns == settings_.max_turns) {
    end(episode, Stop::max_turns);
  }
}

void Toolbox::restart(Episode& episode) {
  for (auto& [host, instance] : episode.instances) discard(host, instance);
  if (++episode.restarts > settings_.retries) {
    // Without a reward the sample is left out.
    episode.reward = NAN;
    episode.stop = Stop::max_turns;
    return episode.jobs.clear();
  }
  episode = {.first_turn = episode.first_turn,
             .done = episode.done,
             .restarts = episode.restarts,
             .rewind_to = std::ssize(episode.first_turn.tokens)};
  take_turn(episode, episode.first_turn);
}

void Toolbox::forget_earlier_issues(const Key& key) {
  const auto& [prompt, id, sample] = key;
  const auto last = episodes_.lower_bound({prompt, id, 0});
  for (auto old = episodes_.lower_bound({prompt, 0, 0}); old != last; old = episodes_.erase(old)) {
    for (auto& [host, instance] : old->second.instances) discard(host, instance);
    open_turns_.erase(old->first);
  }
}

void Toolbox::end(Episode& episode, Stop stop) const {
  episode.stop = stop;
  episode.jobs.clear();
  std::set<Host> hosts;
  for (const auto& [name, tool] : tools_.by_name) {
    if (tool.stateful && hosts.insert(tool.host).second) episode.jobs.push_back({tool, Json{{"end", true}}});
  }
}

void Toolbox::advance(const Key& key) {
  Episode& episode = episodes_.at(key);
  while (episode.stop == Stop::none && !episode.jobs.empty()) {
    if (tools_.by_name.contains(episode.jobs.front().request.at("name"))) return start(key, episode);
    add_output(episode,
               fmt::format("there is no such tool. There are: {}", fmt::join(std::views::keys(tools_.by_name), ", ")),
               true);
  }
  if (episode.stop == Stop::none) {
    const Json outputs = std::exchange(episode.outputs, Json::array());
    Reply reply{episode.turn.task.id, episode.turn.sample, dialogue_.reply(episode.turn, outputs)};
    if (std::ssize(reply.tokens) < episode.turn.room) {
      ++episode.turns;
      for (Json& kept : std::exchange(episode.kept_outputs, Json::array())) episode.messages.push_back(std::move(kept));
      reply.rewind_to = std::exchange(episode.rewind_to, 0);
      open_turns_.erase(key);
      return episode.done(std::move(reply));
    }
    end(episode, Stop::length);
  }
  if (!episode.jobs.empty()) return start(key, episode);
  episode.done(last_reply(episode));
  open_turns_.erase(key);
  episodes_.erase(key);
}

void Toolbox::start(const Key& key, Episode& episode) {
  Job& job = episode.jobs.front();
  job.number = next_call_++;
  // For verl's agent_data.
  if (job.where.stateful && job.where.host == Host::shared_python && episode.stop == Stop::none)
    job.request["messages"] = episode.messages;
  Json request = job.request;
  std::shared_ptr<ProcessPool::Session> session;
  if (job.where.stateful) {
    Instance& instance = episode.instances[job.where.host];
    if (!instance.session)
      instance = {next_instance_++, ProcessPool::new_session(/*alone=*/job.losses > 0), std::move(instance.history)};
    if (instance.replayed < instance.history.size()) request = instance.history[instance.replayed].first;
    request["episode"] = instance.id;
    session = instance.session;
  }
  send(job.where.host, with_row(request, episode.turn.task.fields), std::move(session),
       [this, key](CallResult result) { inbox_.deliver({key, std::move(result)}); });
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

Toolbox::News Toolbox::take() {
  auto [deliveries, events, failure] = inbox_.take();
  News news{std::move(events), std::move(failure)};
  for (const auto& [key, result] : deliveries) {
    const auto episode = episodes_.find(key);
    if (episode == episodes_.end()) continue;
    if (result.kind == Kind::failed) {
      news.failure = fmt::format("a tool failed on row {}:\n{}", episode->second.turn.task.row, result.problem);
      break;
    }
    watch(episode->second, result, news);
    record(episode->second, result);
    advance(key);
  }
  return news;
}

void Toolbox::watch(const Episode& episode, const CallResult& result, News& news) {
  // A lost call is made again, and the end of an instance is no call of the model's.
  if (episode.stop != Stop::none || result.kind == Kind::lost) return;
  const Job& job = episode.jobs.front();
  const bool answered = result.kind == Kind::answered;
  if (answered && result.answer.value("failed", Json()) != true) return streak_.succeeded(job.number);
  streak_.failed(job.number,
                 fmt::format("{} on row {}: {}", to_text(job.request.at("name")), episode.turn.task.row,
                             excerpt(answered ? text_of(result.answer.value("output", Json(""))) : result.problem)));
  const std::string text = fmt::format("the last {} calls of the tools have failed. The first was {}", streak_.length(),
                                       streak_.first_cause());
  if (streak_.length() >= FailureStreak::limit && news.failure.empty()) news.failure = text;
  if (streak_.length() >= failures_to_warn && !std::exchange(has_warned_, true)) {
    news.events.push_back({.name = "warning", .role = "tool", .detail = text});
  }
}

void Toolbox::record(Episode& episode, const CallResult& result) {
  Job& job = episode.jobs.front();
  const bool answered = result.kind == Kind::answered;
  if (job.where.stateful) {
    Instance& instance = episode.instances.at(job.where.host);
    const bool replaying = instance.replayed < instance.history.size();
    if (answered) {
      Json answer = result.answer;
      if (answer.is_object()) answer.erase("id");
      if (replaying) return answer == instance.history[instance.replayed++].second ? void() : restart(episode);
      ++instance.replayed;
      instance.history.emplace_back(job.request, std::move(answer));
    } else {
      discard(job.where.host, instance);
      if (!result.blameless) ++job.faults;
      const bool may_retry = job.faults <= settings_.retries && ++job.losses <= max_losses;
      if (may_retry && (replaying || result.kind == Kind::lost)) return;
    }
  }
  if (const Json reward = answered ? result.answer.value("reward", Json()) : Json(); reward.is_number()) {
    episode.reward += reward.get<double>();
    if (episode.stop == Stop::none) episode.call_rewards.push_back(reward);
  }
  if (const Json state = answered ? result.answer.value("state", Json()) : Json(); state.is_object()) {
    episode.state.update(state);
  }
  if (result.kind == Kind::timed_out) ++episode.timeouts;
  if (episode.stop != Stop::none) {
    // Without its part the reward is unknown, which leaves the sample out.
    if (!answered) episode.reward = NAN;
    episode.jobs.pop_front();
  } else if (answered) {
    add_output(episode, text_of(result.answer.value("output", Json(""))), result.answer.value("failed", Json()) == true,
               result.answer.value("list", Json()));
  } else {
    add_output(episode, result.kind == Kind::timed_out ? "the tool took too long" : "the tool crashed", true);
  }
}

void Toolbox::add_output(Episode& episode, std::string text, bool failed, const Json& list) const {
  if (std::ssize(text) > settings_.max_output_bytes) {
    text.resize(settings_.max_output_bytes);
    while (!text.empty() && !last_char(text).valid) text.pop_back();
    text += "...(cut)";
  }
  ++episode.calls;
  if (failed) ++episode.errors;
  episode.outputs.push_back({{"role", "tool"},
                             {"name", episode.jobs.front().request.at("name")},
                             {"content", (failed ? "Error: " : "") + to_valid_utf8(text)}});
  Json& kept = episode.kept_outputs.emplace_back(episode.outputs.back());
  if (list.is_array()) kept["content"] = list;
  episode.jobs.pop_front();
}

Reply Toolbox::last_reply(const Episode& episode) const {
  const bool is_given_up = episode.restarts > settings_.retries;
  Reply reply{.task = episode.turn.task.id,
              .sample = episode.turn.sample,
              .stop = episode.stop,
              .messages = to_text(episode.messages),
              .notes = to_text({{"call_rewards", episode.call_rewards}, {"state", episode.state}}),
              .reward = settings_.reward_weight == 0 && !is_given_up ? 0 : settings_.reward_weight * episode.reward,
              .rewind_to = episode.rewind_to};
  for (const auto& [name, count] : {std::pair("turns", episode.turns), std::pair("calls", episode.calls),
                                    std::pair("errors", episode.errors), std::pair("timeouts", episode.timeouts)}) {
    reply.details.push_back({fmt::format("tools/{}", name), static_cast<double>(count)});
  }
  if (std::isfinite(episode.reward)) reply.details.push_back({"tools/reward", episode.reward});
  return reply;
}

}  // namespace troupe
