#include <algorithm>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/tools/dialogue.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/text/plain_text.hpp>

namespace troupe {
namespace {

constexpr auto nowhere = std::string_view::npos;
constexpr std::string_view call_mark = "TroupeCallMark", argument_mark = "TroupeArgumentMark",
                           output_mark = "TroupeOutputMark";
// Mistral's template wants nine letters or digits.
constexpr std::string_view call_id = "call00000";

ChatTemplate template_of(const Model& model) {
  auto found = ChatTemplate::from_files(model.files, model.template_arguments, model.chat_template);
  if (!found)
    throw InputError("tools need a chat template, and {} has none. Set model.chat_template",
                     model.files.folder().string());
  return std::move(*found);
}

/// `turn` is the made-up call as the template writes it.
CallFormat format_of(std::string_view name, std::string_view turn, const Model& model) {
  if (name == "auto" && turn.find(argument_mark) == nowhere) return CallFormat::hermes;
  for (const CallFormat format : call_formats) {
    if (name == "auto" ? !parse_turn(turn, format).calls.empty() : name == name_of(format)) return format;
  }
  throw InputError(
      "the chat template of {} writes a call in a form that Troupe cannot read: {}. If the model knows another, set "
      "tools.format",
      model.files.folder().string(), excerpt(turn));
}

}  // namespace

Dialogue::Dialogue(const Model& model, const Json& schemas, const RunConfig& config)
    : tokenizer_(model.tokenizer), end_tokens_(model.end_tokens), template_(template_of(model)) {
  schemas_ = schemas;
  const std::string name = schemas.at(0).at("function").at("name");
  // Some templates show only the content, and some only the call.
  const Json call{{"id", call_id},
                  {"type", "function"},
                  {"function", {{"name", name}, {"arguments", {{argument_mark, call_mark}}}}}};
  if (!config.data.system_prompt.empty())
    opening_.push_back({{"role", "system"}, {"content", config.data.system_prompt}});
  opening_.push_back({{"role", "user"}, {"content", "?"}});
  const std::string prompt = template_.render(opening_, true, schemas_);
  shows_tools_ = prompt != template_.render(opening_, true);
  opening_.push_back({{"role", "assistant"}, {"content", call_mark}, {"tool_calls", Json::array({call})}});

  const std::string rendered = render(Json::array({{{"role", "tool"}, {"name", name}, {"content", output_mark}}}));
  if (after_call(rendered).find(output_mark) == nowhere) {
    throw InputError(
        "the chat template of {} does not show a call, an end token and then a message of the role \"tool\". Give the "
        "model a chat_template.jinja that does",
        model.files.folder().string());
  }
  const auto said = std::string_view(rendered).substr(0, rendered.size() - after_call(rendered).size());
  format_ = format_of(config.tools.format, {std::ranges::mismatch(said, prompt).in1, said.end()}, model);
}

std::string Dialogue::render(const Json& outputs, const Json& row) const {
  Json messages = opening_;
  // A system message can change how each turn begins, as SmolLM3's /no_think does.
  if (const Json prompt = row.value("prompt", Json()); prompt.is_array() && !prompt.empty() && prompt[0].is_object() &&
                                                       prompt[0].value("role", Json()) == "system" &&
                                                       prompt[0].value("content", Json()).is_string()) {
    if (messages[0]["role"] == "system") messages.erase(0);
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", prompt[0]["content"]}});
  }
  const Json arguments = row.value("chat_template_kwargs", Json());
  for (const Json& output : outputs) messages.emplace_back(output)["tool_call_id"] = call_id;
  return template_.render(messages, true, schemas_, arguments);
}

std::string_view Dialogue::after_call(std::string_view rendered) const {
  rendered.remove_prefix(std::min(rendered.size(), rendered.find(call_mark)));
  std::size_t end = rendered.size();
  for (const std::int32_t token : end_tokens_) {
    if (const auto spelled = tokenizer_.token_bytes(token); !spelled.empty())
      end = std::min(end, rendered.find(spelled));
  }
  return rendered.substr(end);
}

ParsedTurn Dialogue::parse(const Turn& turn) const {
  const std::span said = std::span(turn.tokens).first(turn.tokens.size() - (turn.stop == Stop::end_token ? 1 : 0));
  return parse_turn(tokenizer_.decode(said, false), format_, schemas_);
}

std::vector<std::int32_t> Dialogue::reply(const Turn& turn, Json outputs) const {
  for (Json& output : outputs) {
    for (const char* key : {"name", "content"}) output[key] = as_plain_text(tokenizer_, output[key]);
  }
  const std::string& row = turn.task.fields;
  const std::string rendered = render(outputs, row.empty() ? Json::object() : parse_json(row, "a row"));
  std::vector<std::int32_t> tokens = encode_marked(tokenizer_, after_call(rendered));
  ensure(!tokens.empty(), "the template ends a call with a token");
  // The model has said that one itself, unless a stop string ended its turn.
  if (std::ranges::count(end_tokens_, turn.tokens.back()) > 0) tokens.erase(tokens.begin());
  return tokens;
}

}  // namespace troupe
