#include <cmath>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/sources/layout.hpp>
#include <troupe/engine/tools/tool_episode.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/text/plain_text.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

using Kind = ToolEpisode::Job::Kind;

std::string output_of(const Json& answer) {
  const Json output = answer.value("output", Json());
  if (output.is_null()) return "";
  return output.is_string() ? output.get<std::string>() : to_text(output);
}

ToolEpisode::ToolEpisode(const Rules& rules, const Task& task, std::int64_t sample)
    : rules_(&rules), task_(&task), sample_(sample) {
  if (!task.messages.empty()) opening_.messages = parse_json(task.messages, "a prompt");
  if (!rules.tools.schemas.empty()) opening_.tools = rules.tools.schemas;
  Fields row(parse_as_written(task.fields.empty() ? "{}" : task.fields, "a row"), "a row");
  if (const std::string arguments = template_arguments_of(row); !arguments.empty())
    opening_.arguments = parse_json(arguments, "a row");
  for (const Tools::Host host : rules.tools.observing) jobs_.push_back({Kind::reset, {host, true}, {{"reset", true}}});
}

std::vector<std::int32_t> ToolEpisode::first_prompt() {
  if (observation_.empty()) {
    if (!rules_->tools.observing.empty() && !opening_.messages.empty() &&
        opening_.messages.back().value("content", "?").empty())
      flaw_ = "the row has no prompt, and the environment gave no observation. Check data.prompt_field";
    return task_->prompt;
  }
  if (opening_.messages.empty()) {
    flaw_ = "a prompt of tokens has no message that the observation could go into";
    return {};
  }
  Chat shown = opening_;
  const std::string content = opening_.messages.back().value("content", "");
  opening_.messages.back()["content"] = content + observation_;
  shown.messages.back()["content"] = content + as_plain_text(rules_->dialogue.tokenizer(), observation_);
  shown.continues = shown.messages.back()["role"] == "assistant";
  std::vector<std::int32_t> prompt = rules_->dialogue.prompt(shown);
  if (std::ssize(prompt) > rules_->prompt_limit) {
    flaw_ =
        fmt::format("the prompt with its observation has {} tokens, and the limit is {}. Raise data.max_prompt_tokens",
                    prompt.size(), rules_->prompt_limit);
  }
  return prompt;
}

std::vector<std::int32_t> ToolEpisode::next_prompt(const Episode& episode) const {
  Chat chat = made_up_chat(outputs_, opening_.tools);
  chat.arguments = opening_.arguments;
  // A system message can change how each turn begins, as SmolLM3's /no_think does.
  const bool has_system = !opening_.messages.empty() && opening_.messages[0]["role"] == "system";
  if (has_system) chat.messages.insert(chat.messages.begin(), opening_.messages[0]);
  std::vector<std::int32_t> ids = episode.ids_of(episode.turns() - 1);
  const auto more = rules_->dialogue.continuation(std::move(chat), has_system ? 2 : 1, ids.back());
  if (!more) throw InputError("row {}: the chat template does not show where the assistant's turn ends", task_->row);
  ids.insert(ids.end(), more->begin(), more->end());
  return ids;
}

std::optional<Sampling> ToolEpisode::begin_turn(Episode& episode) {
  const RunConfig::Rollout& rollout = rules_->config.rollout;
  const bool is_first = episode.turns() == 0;
  const std::vector<std::int32_t> prompt = is_first ? first_prompt() : next_prompt(episode);
  if (is_first) token_limit_ = std::ssize(prompt) + length_limit(rollout, task_->row, task_->samples, sample_);
  if (!flaw_.empty()) reward_ = NAN;
  if (!flaw_.empty() || std::ssize(prompt) >= token_limit_) {
    stop(Stop::length);
    return std::nullopt;
  }
  turns_ += is_first ? 0 : 1;
  outputs_.clear();
  for (Json& kept : std::exchange(kept_outputs_, Json::array())) messages_.push_back(std::move(kept));
  episode.begin_turn(prompt);
  return Sampling{.max_tokens = token_limit_ - std::ssize(prompt),
                  .distribution = distribution_of(rules_->config, task_->temperature, task_->held_out),
                  .stop = rollout.stop,
                  .ignore_eos = rollout.ignore_eos};
}

void ToolEpisode::end_turn(const Trajectory& completion) {
  const auto& [tools, dialogue, config, prompt_limit] = *rules_;
  auto [content, calls] = tools.by_name.empty() ? ParsedTurn{completion.as_written()}
                                                : parse_turn(completion.as_written(), dialogue.format(), tools.schemas);
  calls.resize(std::min(std::ssize(calls), config.tools.max_calls));
  Json& message = messages_.emplace_back(Json{{"role", "assistant"}, {"content", std::move(content)}});
  for (auto& [name, arguments] : calls)
    message["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}});
  for (const Json& call : message.value("tool_calls", Json::array())) {
    const auto tool = tools.by_name.find(call["function"]["name"]);
    Job& job = jobs_.emplace_back(
        Job{Kind::call, tool == tools.by_name.end() ? Tools::Entry() : tool->second, call["function"]});
    // verl's agent_data has the messages too.
    if (job.where.stateful && job.where.host == Tools::Host::shared_python) job.request["messages"] = messages_;
  }
  if (calls.empty() && tools.user) {
    const Json said = dialogue.message_of(completion, nullptr)["content"];
    jobs_.push_back({Kind::user, {*tools.user, true}, {{"message", said}}});
  }
  last_turn_stop_ = completion.stop;
  if (jobs_.empty() || completion.stop == Stop::length) return stop(completion.stop);
  if (turns_ == config.tools.max_turns) return stop(Stop::max_turns);
  skip_unknown_tools();
}

void ToolEpisode::skip_unknown_tools() {
  const auto& known = rules_->tools.by_name;
  while (job() != nullptr && job()->kind == Kind::call && !known.contains(job()->request.at("name")))
    add_output(fmt::format("there is no such tool. There are: {}", fmt::join(std::views::keys(known), ", ")), true);
}

void ToolEpisode::stop(Stop why) {
  stop_ = why;
  jobs_.clear();
  for (const Tools::Host host : rules_->tools.stateful) jobs_.push_back({Kind::end, {host, true}, {{"end", true}}});
}

void ToolEpisode::give_up() {
  is_given_up_ = true;
  reward_ = NAN;
  stop_ = Stop::max_turns;
  jobs_.clear();
}

void ToolEpisode::record(const CallResult& result) {
  const Kind kind = jobs_.front().kind;
  const bool answered = result.kind == CallResult::Kind::answered;
  const Json answer = answered ? result.answer : Json::object();
  if (const Json reward = answer.value("reward", Json()); reward.is_number()) {
    reward_ += reward.get<double>();
    if (kind == Kind::call) call_rewards_.push_back(reward);
  }
  if (const Json state = answer.value("state", Json()); state.is_object()) state_.update(state);
  if (result.kind == CallResult::Kind::timed_out) ++timeouts_;
  if (!answered && kind != Kind::call) {
    // The model is not to learn from a user or an observation that is missing. Without its part the reward is unknown.
    if (kind == Kind::reset) flaw_ = "the environment did not reset: " + excerpt(result.problem);
    reward_ = NAN;
    return kind == Kind::end ? jobs_.pop_front() : give_up();
  }
  if (kind == Kind::reset) observation_ += to_valid_utf8(output_of(answer));
  if (kind == Kind::reset || kind == Kind::end) return jobs_.pop_front();
  if (kind == Kind::user && answer.value("output", Json()).is_null()) return stop(last_turn_stop_);
  if (answered) {
    add_output(output_of(answer), answer.value("failed", Json()) == true, answer.value("list", Json()));
  } else {
    add_output(result.kind == CallResult::Kind::timed_out ? "the tool took too long" : "the tool crashed", true);
  }
  skip_unknown_tools();
}

void ToolEpisode::add_output(std::string text, bool failed, const Json& list) {
  if (const std::int64_t most = rules_->config.tools.max_output_bytes; std::ssize(text) > most) {
    text.resize(most);
    while (!text.empty() && !last_char(text).valid) text.pop_back();
    text += "...(cut)";
  }
  const bool is_call = jobs_.front().kind == Kind::call;
  ++calls_;
  if (failed) ++errors_;
  Json& output = outputs_.emplace_back(Json{{"role", is_call ? "tool" : "user"}});
  if (is_call) output["name"] = jobs_.front().request.at("name");
  output["content"] = (failed ? "Error: " : "") + to_valid_utf8(text);
  Json& kept = kept_outputs_.emplace_back(output);
  if (list.is_array() && is_call) kept["content"] = list;
  jobs_.pop_front();
}

Ending ToolEpisode::ending() const {
  const double weight = rules_->config.tools.reward_weight;
  const bool is_left_out = is_given_up_ || !flaw_.empty();
  Ending ending{.stop = stop_,
                .messages = opening_.messages,
                .opening = opening_.messages.size(),
                .reward = weight == 0 && !is_left_out ? 0 : weight * reward_,
                .is_scored = is_left_out,
                .notes = to_text({{"call_rewards", call_rewards_}, {"state", state_}})};
  ending.messages.insert(ending.messages.end(), messages_.begin(), messages_.end());
  for (const auto& [name, count] : {std::pair("turns", turns_), std::pair("calls", calls_),
                                    std::pair("errors", errors_), std::pair("timeouts", timeouts_)}) {
    ending.details.push_back({fmt::format("tools/{}", name), static_cast<double>(count)});
  }
  if (std::isfinite(reward_)) ending.details.push_back({"tools/reward", reward_});
  return ending;
}

}  // namespace troupe
