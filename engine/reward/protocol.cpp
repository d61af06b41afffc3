#include <troupe/engine/reward/protocol.hpp>
#include <troupe/engine/trajectory/tree.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_details = 64, max_name_bytes = 100;

bool is_figure(const Json& value) { return value.is_number() || value.is_boolean(); }

double figure_of(const Json& value) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  return value.get<double>();
}

}  // namespace

std::string request_text(const RewardPart& part, const Group& group, std::size_t first, const PromptText& text_of) {
  const Task& task = group.task;
  Json object{{"prompt", text_of(task.prompt, /*skip_special=*/true)},
              {"answer", task.answer},
              {"data_source", task.source},
              {"step", task.step},
              {"held_out", task.held_out}};
  for (const Trajectory& sample : std::span(group.samples).subspan(first, part.batched ? group.samples.size() : 1)) {
    const auto add = [&](const char* one, const char* all, Json value) {
      (part.batched ? object[all].emplace_back() : object[one]) = std::move(value);
    };
    add("completion", "completions", part.text_of(sample));
    const std::vector<std::int32_t> ids(after_opening(sample).begin(), after_opening(sample).end());
    add("completion_ids", "completion_ids", ids);
    if (sample.messages.empty()) continue;
    add("messages", "messages", parse_json(sample.messages, "an episode"));
    add("transcript", "transcripts", text_of(ids, !part.settings.keep_special_tokens));
    if (!sample.notes.empty()) add("tools", "tools", parse_json(sample.notes, "an episode"));
  }
  if (object.contains("messages") && !task.messages.empty())
    object["opening"] = parse_json(task.messages, "an episode");
  std::string text = to_text(object);
  text.pop_back();
  // The row goes in as text, so that an integer of any length stays what it is.
  const auto or_empty = [](std::string_view json) { return json.empty() ? "{}" : json; };
  return text += fmt::format(R"(,"kwargs":{},"row":{}}})", or_empty(part.settings.kwargs.text), or_empty(task.fields));
}

Score score_from(const Json& answer) {
  const Json& value = answer.contains("score") ? answer.at("score") : answer;
  if (!is_figure(value) && !value.is_null()) {
    throw InputError(R"(it answered {}. Give a number or null, or an object with that as its "score")",
                     excerpt(to_text(answer)));
  }
  Score score;
  if (!value.is_null()) score.value = figure_of(value);
  if (!answer.is_object()) return score;
  for (const auto& [name, member] : answer.items()) {
    if (name == "score" || !is_figure(member) || score.details.size() == max_details) continue;
    score.details.push_back({name.substr(0, max_name_bytes), figure_of(member)});
  }
  return score;
}

}  // namespace troupe
