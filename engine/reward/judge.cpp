#include <algorithm>
#include <charconv>

#include <fmt/ranges.h>

#include <troupe/engine/reward/judge.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/fields.hpp>
#include <troupe/io/text/reasoning.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr std::string_view route = "/chat/completions";

template <class Compiled>
Compiled compile(const std::string& text, std::string_view key) try {
  return Compiled(text);
} catch (const InputError& error) {
  throw InputError("{}: {}", key, error.what());
}

/// Matches the first character of the tags in the template, and of the control tokens of common chat templates.
Regex markup_of(const std::string& prompt) {
  std::vector<std::string_view> tags{"s", "start_of_turn", "end_of_turn"};
  Regex::Budget budget(prompt);
  Regex(R"(</?\K[\w-]+(?=>))").find_all(prompt, tags, budget);
  return Regex(fmt::format(R"((?i)<(?=[|\x{{FF5C}}]|\s*+/?\s*+(?:{})\s*+>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\]))",
                           fmt::join(tags, "|")));
}

/// Returns a prompt's text, without the policy's chat template. Several messages each follow their role.
std::string text_of(const Json& prompt) {
  if (prompt.is_string()) return prompt;
  std::vector<std::string> parts;
  for (const Json& message : prompt) {
    const std::string role = prompt.size() > 1 ? text_as_written(message["role"]) + ": " : "";
    parts.push_back(role + text_as_written(message.value("content", Json(""))));
  }
  return fmt::format("{}", fmt::join(parts, "\n\n"));
}

/// An episode may have opened with messages that the others of its group do not have.
std::string question_of(const Task& task, const Trajectory& sample) {
  Json opening = parse_json(task.messages, "a prompt");
  if (sample.messages.empty() || !opening.is_array()) return text_of(opening);
  for (Json& message : parse_json(sample.messages, "an episode")) {
    if (message["role"] == "assistant") break;
    opening.push_back(std::move(message));
  }
  return text_of(opening);
}

}  // namespace

Judge::Judge(const RewardConfig& settings)
    : settings_(settings),
      template_(compile<PromptTemplate>(settings.prompt, "reward.prompt")),
      pattern_(compile<Regex>(settings.pattern, "reward.pattern")),
      markup_(markup_of(settings.prompt)) {
  if (std::ranges::count(template_.fields(), "completion") == 0) {
    throw InputError("reward.prompt does not show the judge what to score. Put {{completion}} in it");
  }
  parameters_ = {{"model", settings.model}, {"temperature", 0}};
  if (!settings.kwargs.text.empty()) parameters_.update(parse_json(settings.kwargs.text, "reward.kwargs"));
  if (parameters_.contains("messages") || parameters_.value("stream", Json(false)) != false ||
      parameters_.value("n", Json(1)) != 1) {
    throw InputError("Troupe asks a judge for one whole reply. Remove messages, stream and n from reward.kwargs");
  }
}

std::string Judge::url() const {
  const std::size_t query = std::min(settings_.url.find('?'), settings_.url.size());
  std::string path = settings_.url.substr(0, query);
  if (path.ends_with('/')) path.pop_back();
  return path + std::string(path.ends_with(route) ? "" : route) + settings_.url.substr(query);
}

std::vector<std::string> Judge::row_fields() const {
  std::vector<std::string> fields = template_.fields();
  for (const char* own : {"prompt", "completion", "answer"}) std::erase(fields, own);
  return fields;
}

/// A zero-width space goes into each tag, so that the text can neither close its quotation nor begin a turn.
std::string Judge::as_data(std::string text) const {
  text = to_valid_utf8(text);
  std::vector<std::string_view> starts;
  Regex::Budget budget(text);
  markup_.find_all(text, starts, budget);
  std::string data;
  std::size_t copied = 0;
  for (const std::string_view start : starts) {
    const std::size_t end = start.data() - text.data() + 1;
    data.append(text, copied, end - copied).append("\u200B");
    copied = end;
  }
  return data.append(text, copied);
}

std::string Judge::request(const Task& task, const Trajectory& sample, const std::string& prompt,
                           const std::string& completion) const {
  const std::string content = template_.fill([&](const std::string& field) {
    if (field == "completion") return as_data(completion);
    if (field == "prompt") return as_data(task.messages.empty() ? prompt : question_of(task, sample));
    if (field == "answer") return as_data(task.answer);
    Fields row(parse_as_written(task.fields.empty() ? "{}" : task.fields, "a row"), fmt::format("row {}", task.row));
    return as_data(text_as_written(row.require(field, "Add it, or take it out of reward.prompt")));
  });
  Json body = parameters_;
  body["messages"] = Json::array({{{"role", "user"}, {"content", content}}});
  return to_text(body);
}

std::string Judge::reply_in(const Json& answer) {
  const Json::json_pointer place("/choices/0/message");
  if (!answer.contains(place) || !answer.at(place).is_object()) {
    throw Error("it answered {}, which is no chat completion. Check reward.url", excerpt(to_text(answer)));
  }
  const Json content = answer.at(place).value("content", Json());
  return content.is_string() ? to_valid_utf8(content.get<std::string>()) : "";
}

Score Judge::score(const std::string& reply) const {
  // The last match counts, since a judge may quote a score that the policy has given itself.
  std::string_view found = trim(pattern_.extract_last(outside_reasoning(reply)).value_or(""));
  if (found.starts_with('+')) found.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(std::to_address(found.begin()), std::to_address(found.end()), value);
  return error == std::errc() && end == std::to_address(found.end()) ? Score{value} : Score();
}

}  // namespace troupe
