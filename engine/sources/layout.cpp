#include <algorithm>
#include <array>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/sources/layout.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/text/template_arguments.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

template <class Compiled>
std::optional<Compiled> compile(const std::string& text, std::string_view key, std::string_view source) {
  try {
    return text.empty() ? std::nullopt : std::optional(Compiled(text));
  } catch (const InputError& error) {
    throw InputError("{}: {}: {}", source, key, error.what());
  }
}

/// Removes the null members at any depth, except in and under the keys `kept`, and returns whether there were any.
/// Parquet gives each message every key that any has, and a template that asks for "tool_calls" would find them.
bool drop_nulls(Json& value, std::initializer_list<std::string_view> kept = {}) {
  if (value.is_primitive()) return false;
  bool has_dropped = false;
  for (auto member = value.begin(); member != value.end();) {
    const bool is_kept = value.is_object() && std::ranges::count(kept, member.key()) > 0;
    const bool goes = !is_kept && value.is_object() && member->is_null();
    has_dropped = (!is_kept && drop_nulls(*member, kept)) || goes || has_dropped;
    member = goes ? value.erase(member) : std::next(member);
  }
  return has_dropped;
}

/// Whether the nulls in the arguments of calls are padding, and not values. JSON that was exported from a table is
/// padded too, which shows in its messages without calls.
bool has_padded_calls(const Json& messages, bool is_from_table) {
  const auto has_calls = [](const Json& one) { return one.contains("tool_calls"); };
  return std::ranges::all_of(messages, has_calls) &&
         (is_from_table || std::ranges::any_of(messages, [](const Json& one) { return one["tool_calls"].is_null(); }));
}

/// Whether it starts as a list of messages does, in JSON or as Python prints it.
bool spells_messages(std::string_view text) {
  for (const char bracket : {'[', '{'}) {
    text = trim_start(text);
    if (!text.starts_with(bracket)) return false;
    text.remove_prefix(1);
  }
  return std::ranges::any_of(std::array{"\"role\"", "\"content\"", "'role'", "'content'"},
                             [&](const char* key) { return text.find(key) != std::string_view::npos; });
}

/// Whether a spreadsheet has written one number so that it reads as another: 12,5 or 1 234 or (7) or 7-.
bool is_misleading_number(std::string_view answer) {
  if (answer.size() > 100 || std::ranges::all_of(answer, [](char c) { return c >= '0' && c <= '9'; })) return false;
  static const Regex numeral(R"(\A[-+\x{2212}\d.,()\h']+\z)"), plain(R"(\A[-+]?(\d{1,3}(,\d{3})+|\d*)(\.\d+)?\.?\z)");
  return numeral.search(answer) && !plain.search(answer);
}

Json message(std::string_view role, Json content) { return {{"role", role}, {"content", std::move(content)}}; }

/// Returns the text or the messages in a field. `mend` ends the error for text that looks like broken messages.
Json text_or_messages(Fields& row, Json& value, const std::string& field, std::string_view mend) {
  const bool is_from_table = row.is_padded() && !value.is_string();
  if (value.is_string() && spells_messages(value.get_ref<const std::string&>()) && !row.unfold(value)) {
    throw InputError(
        "{}: the field \"{}\" looks like a list of messages, but is not valid JSON. Save it with json.dumps, or as "
        "Parquet{}",
        row.where(), field, mend);
  }
  Json content = value;
  has_padded_calls(content, is_from_table) ? drop_nulls(content) : drop_nulls(content, {"arguments"});
  return checked_prompt(std::move(content), field, row.where());
}

/// Whether a completion that is text spells a conversation, and not some other list that the model is to write.
bool spells_turns(const Fields& row, Json text) {
  if (!text.is_string() || !spells_messages(text.get_ref<const std::string&>())) return false;
  static const Regex turn(R"(["']role["']\s*:\s*["']assistant["'])");
  if (!row.unfold(text)) return turn.search(text.get_ref<const std::string&>());
  return std::ranges::any_of(
      text, [](const Json& one) { return one.is_object() && one.value("role", Json()) == "assistant"; });
}

/// Makes each message's weight 0 or 1, and each call's arguments an object, which OpenAI's files have as text.
void settle_turns(const Fields& row, Json& messages) {
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      for (Json& call : message["tool_calls"]) {
        Json& function = call.contains("function") ? call["function"] : call;
        if (function.contains("arguments")) row.unfold(function["arguments"]);
      }
    }
    if (!message.contains("weight")) continue;
    const Json weight = parse_json(json_as_written(message["weight"]), row.where());
    if (weight != 0 && weight != 1) {
      throw InputError(R"({}: a message has the "weight" {}. Give 0 to leave it untrained, or 1)", row.where(),
                       to_text(weight).substr(0, 100));
    }
    message["weight"] = weight == 0 ? 0 : 1;
  }
}

bool has_value(Fields& row, std::string_view field) {
  const Json* value = row.find(field);
  return value != nullptr && !value->is_null();
}

}  // namespace

std::string template_arguments_of(Fields& row) {
  Json arguments = Json::object();
  if (Json* given = row.find("chat_template_kwargs"); given != nullptr && !given->is_null()) {
    row.unfold(*given);
    drop_nulls(*given);
    check_template_arguments(*given, row.where() + ": chat_template_kwargs");
    arguments = *given;
  }
  if (const Json* given = row.find("tools"); given != nullptr) {
    Json tools = *given;
    if (!row.unfold(tools) && tools.is_string() && trim(tools.get_ref<const std::string&>()).starts_with("[{")) {
      throw InputError(R"({}: the field "tools" is not valid JSON. Save it with json.dumps)", row.where());
    }
    const bool is_from_table = row.is_padded() && std::ranges::any_of(*given, &Json::is_object);
    for (Json& tool : tools) row.unfold(tool);
    // A parameter's default may be null. Any other null shows that the schemas are padded, and then that one is too.
    if (drop_nulls(tools, {"default"}) || is_from_table) drop_nulls(tools);
    // Anything else of that name, such as a list of names, is a column for the reward.
    if (is_tool_list(tools) && !tools.empty()) arguments["tools"] = std::move(tools);
  }
  return arguments.empty() ? "" : json_as_written(arguments);
}

Layout::Layout(const RunConfig& config, RowNeeds needs)
    : data_(config.data),
      needs_(std::move(needs)),
      template_(compile<PromptTemplate>(data_.prompt_template, "data.prompt_template", config.source)),
      pattern_(compile<Regex>(data_.answer_pattern, "data.answer_pattern", config.source)),
      answer_fields_{"reward_model.ground_truth", "answer", "solution", "ground_truth"} {
  if (!data_.answer_field.empty()) answer_fields_ = {data_.answer_field};
  if (pattern_ && needs_.answer == Reward::Answer::optional) needs_.answer = Reward::Answer::text;
}

Columns Layout::columns() const {
  std::vector<std::string> paths = template_ ? template_->fields() : std::vector{data_.prompt_field};
  paths.insert(paths.end(), answer_fields_.begin(), answer_fields_.end());
  paths.insert(paths.end(), {data_.source_field, "tools", "chat_template_kwargs"});
  if (needs_.completion) paths.insert(paths.end(), {data_.completion_field, "messages"});
  Columns columns{paths, needs_.fields};
  for (const std::string& path : paths) {
    if (const auto dot = path.find('.'); dot != std::string::npos) columns.names.push_back(path.substr(0, dot));
  }
  return columns;
}

std::size_t Layout::answer_candidate(Fields& row) const {
  const auto present = [&](const std::string& field) { return row.find(field) != nullptr; };
  return std::ranges::find_if(answer_fields_, present) - answer_fields_.begin();
}

void Layout::settle(Fields first_row) { chosen_ = answer_candidate(first_row); }

Json Layout::prompt_of(Fields& row, const std::string& field) const {
  const auto value_of = [&](const std::string& name) {
    return text_as_written(row.require(name, "Add it, or write {{ }} in data.prompt_template for plain braces"));
  };
  Json prompt =
      template_ && field == data_.prompt_field
          ? checked_prompt(template_->fill(value_of), template_->fields().front(), row.where())
          : text_or_messages(row, row.require(field, "Add it, or set data.prompt_field"), field,
                             fmt::format(R"(. If it is meant as text, set data.prompt_template to "{{{}}}")", field));
  const bool system = !data_.system_prompt.empty();
  if (prompt.is_string() && (data_.chat || system)) prompt = Json::array({message("user", std::move(prompt))});
  if (system && prompt.front()["role"] != "system") {
    prompt.insert(prompt.begin(), message("system", data_.system_prompt));
  }
  return prompt;
}

std::pair<Json, Json> Layout::demonstration_of(Fields& row) const {
  const std::string& field = data_.completion_field;

  Json prompt, completion;
  if (has_value(row, field) || template_ || field != "completion") {
    prompt = prompt_of(row, data_.prompt_field);
    Json& value = row.require(field, "Add it, or set data.completion_field");
    const bool is_plain = value.is_primitive() && !spells_turns(row, value);
    completion = is_plain ? Json(text_as_written(value)) : text_or_messages(row, value, field, "");
    if (prompt.is_string() && completion.is_string()) return {prompt, completion};
    if (prompt.is_string()) prompt = Json::array({message("user", prompt)});
    if (completion.is_string()) completion = Json::array({message("assistant", completion)});
    settle_turns(row, prompt);
    settle_turns(row, completion);
  } else {
    const bool is_named = data_.prompt_field != "prompt" && has_value(row, data_.prompt_field);
    const std::string whole = !is_named && has_value(row, "messages") ? "messages" : data_.prompt_field;
    if (has_value(row, whole)) completion = prompt_of(row, whole);
    if (completion.is_array()) settle_turns(row, completion);
    if (!completion.is_array() || (whole != "messages" && std::ranges::none_of(completion, is_trained))) {
      row.require(field,
                  R"(Give sft a prompt and a completion, or "messages". data.completion_field names another field)");
    }
    const auto first = std::ranges::find_if(completion, is_trained);
    prompt = Json::array_t(completion.begin(), first);
    completion.erase(completion.begin(), first);
  }

  if (std::ranges::none_of(completion, is_trained)) {
    throw InputError(R"({}: there is no message of the role "assistant" to train on. Add one, or remove the row)",
                     row.where());
  }
  return {prompt, completion};
}

std::string Layout::answer_of(Fields& row) const {
  const std::size_t own = answer_candidate(row), none = answer_fields_.size();
  if (own < chosen_ && chosen_ < none) {
    throw InputError(R"({}: this row has "{}", but the first row has only "{}". Set data.answer_field to either)",
                     row.where(), answer_fields_[own], answer_fields_[chosen_]);
  }
  const std::size_t index = chosen_ < none ? chosen_ : own;
  const std::string& field = index < none ? answer_fields_[index] : answer_fields_[none > 1 ? 1 : 0];
  if (needs_.answer == Reward::Answer::optional) {
    const Json* value = row.find(field);
    return value == nullptr || value->is_null() ? "" : text_as_written(*value);
  }
  const auto refusal = [&](std::string_view reason) {
    return InputError("{}: the field \"{}\" {}", row.where(), field, reason);
  };
  const Json& value = row.require(field, "Add it, or set data.answer_field");
  if (value.is_structured()) {
    throw refusal(fmt::format("is an {}. Make it a string or a number, or name a part, as in \"{}.{}\"",
                              value.type_name(), field, value.is_array() ? "0" : "value"));
  }
  std::string answer = text_as_written(value);
  if (pattern_) {
    std::optional<std::string_view> found;
    try {
      found = pattern_->extract(answer);
    } catch (const Error& error) {
      throw refusal(fmt::format("cannot be searched: {}", error.what()));
    }
    if (!found) throw refusal("has no match of data.answer_pattern. Mend the row or the pattern");
    answer = std::string(*found);
  }
  if (needs_.answer != Reward::Answer::number) return answer;
  if (!last_number(answer)) throw refusal("holds no number. Mend the row, or use the exact reward");
  if (is_misleading_number(trim(answer))) {
    throw refusal(fmt::format("is {}, which can be read in two ways. Write numbers as in -1234.5", to_text(answer)));
  }
  return answer;
}

Row Layout::read(Fields row) const {
  using Use = RowNeeds::PromptUse;
  // An agent gets any prompt as it is, unless the run file says how to make one.
  const bool makes_prompt =
      template_ ||
      (needs_.prompt == Use::none && (data_.chat || !data_.system_prompt.empty() || data_.prompt_field != "prompt"));
  Json prompt = "", completion;
  if (needs_.completion) {
    std::tie(prompt, completion) = demonstration_of(row);
  } else if (makes_prompt || needs_.prompt == Use::required ||
             (needs_.prompt == Use::optional && has_value(row, data_.prompt_field))) {
    prompt = prompt_of(row, data_.prompt_field);
  } else if (needs_.prompt == Use::optional) {
    prompt = Json::array({message("user", "")});
    if (!data_.system_prompt.empty()) prompt.insert(prompt.begin(), message("system", data_.system_prompt));
  }
  Row read{std::move(prompt), answer_of(row), row.where()};
  if (needs_.completion) read.completion = json_as_written(completion);
  if (read.prompt.is_array()) read.template_arguments = template_arguments_of(row);
  if (const Json* source = row.find(data_.source_field); source != nullptr && !source->is_null()) {
    read.source = trim(text_as_written(*source));
  }
  if (const std::string objection = needs_.objection ? needs_.objection(read.source, read.answer) : "";
      !objection.empty()) {
    throw InputError("{}: {}", read.where, objection);
  }
  if (!needs_.fields) return read;
  for (const std::string& field :
       needs_.required_fields ? needs_.required_fields(read.source) : std::vector<std::string>()) {
    row.require(field, "Add it, or take it out of reward.prompt");
  }
  // Some writers store these objects of verl's as text.
  for (const char* name : {"reward_model", "extra_info"}) {
    if (Json* field = row.find(name)) row.unfold(*field);
  }
  if (makes_prompt) {
    Json fields = row.object();
    fields["prompt"] = read.prompt;
    read.fields = json_as_written(fields);
  } else {
    read.fields = json_as_written(row.object());
  }
  return read;
}

}  // namespace troupe
