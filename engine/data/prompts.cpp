#include <algorithm>
#include <ctime>

#include <troupe/engine/data/prompts.hpp>

namespace troupe {

std::chrono::year_month_day today() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  ::localtime_r(&now, &parts);
  return std::chrono::year(parts.tm_year + 1900) / (parts.tm_mon + 1) / parts.tm_mday;
}

Json prompt_of(const JsonRow& line, const std::string& field, std::string_view mend) {
  const Json& prompt = line.field(field, mend);
  check_prompt(prompt, field, line.where);
  return prompt;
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

std::vector<std::int32_t> PromptEncoder::prompt(const Json& prompt, std::string_view where) {
  const Tokenizer& tokenizer = model_.tokenizer;
  std::vector<std::int32_t> ids;
  if (prompt.is_string()) {
    if (!tools_.is_null()) throw InputError("{}: the prompt is text, but tools need messages. Set data.chat", where);
    const auto& text = prompt.get_ref<const std::string&>();
    ids = tokenizer.encode(text, true);
    // Text that spells out the begin token does not get a second one.
    if (ids.size() > 1 && ids[0] == ids[1] && tokenizer.is_special(ids[0])) ids = tokenizer.encode(text, false);
  } else {
    if (!template_) {
      template_ = ChatTemplate::from_folder(model_.folder, model_.template_arguments);
      if (!template_) {
        throw InputError("{}: the prompt is a list of messages, but {} has no chat template. Use text prompts", where,
                         model_.folder.string());
      }
      template_->fix_date(date_);
    }
    try {
      ids = tokenizer.encode(template_->render(prompt, true, tools_), false);
    } catch (const InputError& error) {
      throw InputError("{}: {}", where, error.what());
    }
  }
  if (ids.empty()) throw InputError("{}: the prompt has no tokens. Give it text that the tokenizer knows", where);
  check_ids(ids, where);
  return ids;
}

}  // namespace troupe
