#include <algorithm>
#include <ctime>

#include <troupe/engine/sources/prompts.hpp>
#include <troupe/io/text/plain_text.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

/// The model must not be shown a tool that it cannot call.
void require_known(const Json& shown, const Json& known) {
  const auto name_of = [](const Json& schema) {
    const Json function = schema.value("function", schema);
    return function.is_object() ? function.value("name", Json()) : Json();
  };
  for (const Json& tool : shown) {
    if (std::ranges::count(known, name_of(tool), name_of) > 0) continue;
    throw InputError(R"(the field "tools" has {}, which is not among the run's tools)", to_text(name_of(tool)));
  }
}

}  // namespace

std::chrono::year_month_day today() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  ::localtime_r(&now, &parts);
  return std::chrono::year(parts.tm_year + 1900) / (parts.tm_mon + 1) / parts.tm_mday;
}

Json prompt_of(const JsonRow& line, const std::string& field, std::string_view mend) {
  return checked_prompt(line.field(field, mend), field, line.where);
}

void add_end_of_turn(Model& model) try {
  const auto chat = ChatTemplate::from_files(model.files, model.template_arguments, model.chat_template);
  if (!chat) return;
  for (const std::int32_t id : model.tokenizer.encode(chat->after_answer(), false)) {
    if (model.tokenizer.is_special(id) && std::ranges::count(model.end_tokens, id) == 0) model.end_tokens.push_back(id);
    if (!trim(model.tokenizer.token_bytes(id)).empty()) return;
  }
} catch (const InputError&) {
  // A template may refuse this made-up chat. If it refuses the prompts too, that is reported with their rows.
  return;
}

void PromptEncoder::check_ids(const std::vector<std::int32_t>& ids, std::string_view where) const {
  const auto beyond = std::ranges::find_if(ids, [&](std::int32_t id) { return id >= model_.spec.vocabulary; });
  if (beyond == ids.end()) return;
  throw InputError("{}: token {} lies beyond the model's {} embeddings. Check that the tokenizer belongs to the model",
                   where, *beyond, model_.spec.vocabulary);
}

std::vector<std::int32_t> PromptEncoder::continuation(std::string_view text, std::string_view where) const {
  auto ids = model_.tokenizer.encode(text, false);
  check_ids(ids, where);
  return ids;
}

std::string PromptEncoder::with_template(
    const Row& row, const std::function<std::string(const ChatTemplate&, const Json&)>& write) const {
  std::unique_lock lock(mutex_);
  if (!template_) {
    template_ = ChatTemplate::from_files(model_.files, model_.template_arguments, model_.chat_template);
    if (!template_) {
      throw InputError(
          "{}: the prompt is a list of messages, but {} has no chat template. Set model.chat_template, or use text "
          "prompts",
          row.where, model_.files.folder().string());
    }
    template_->fix_date(date_);
  }
  const ChatTemplate& chat = *template_;
  lock.unlock();
  try {
    const Json arguments = row.template_arguments.empty() ? Json() : parse_json(row.template_arguments, row.where);
    if (!tools_.is_null() && arguments.contains("tools")) require_known(arguments["tools"], tools_);
    return write(chat, arguments);
  } catch (const InputError& error) {
    throw InputError("{}: {}", row.where, error.what());
  }
}

std::string PromptEncoder::prompt_text(const Row& row) const {
  return with_template(row, [&](const ChatTemplate& chat, const Json& arguments) {
    return chat.prompt(row.prompt, tools_.empty() ? Json() : tools_, arguments);
  });
}

std::string PromptEncoder::render(const Row& row, const Json& messages, bool add_generation_prompt) const {
  return with_template(row, [&](const ChatTemplate& chat, const Json& arguments) {
    return chat.render(messages, add_generation_prompt, tools_, arguments);
  });
}

std::vector<std::int32_t> PromptEncoder::prompt(const Row& row) const {
  const Json& prompt = row.prompt;
  const std::string& where = row.where;
  const Tokenizer& tokenizer = model_.tokenizer;
  std::vector<std::int32_t> ids;
  if (prompt.is_string()) {
    if (!tools_.is_null()) throw InputError("{}: the prompt is text, but tools need messages. Set data.chat", where);
    ids = encode_prompt(tokenizer, prompt.get_ref<const std::string&>());
  } else {
    ids = tokenizer.encode(prompt_text(row), false);
  }
  if (ids.empty()) throw InputError("{}: the prompt has no tokens. Give it text that the tokenizer knows", where);
  check_ids(ids, where);
  return ids;
}

}  // namespace troupe
