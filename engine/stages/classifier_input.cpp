#include <algorithm>

#include <troupe/engine/stages/classifier_input.hpp>
#include <troupe/io/text/plain_text.hpp>
#include <troupe/models/families/config_overrides.hpp>

namespace troupe {

ClassifierInput::ClassifierInput(const Model& model, std::chrono::year_month_day date)
    : model_(model),
      template_(ChatTemplate::from_files(model.files)),
      padding_(language_settings(parse_json_object(model.config, "config.json")).value("pad_token_id", Json())) {
  if (template_) template_->fix_date(date);
}

std::vector<std::int32_t> ClassifierInput::encode(const Task& task, const Trajectory& sample) const {
  if (task.messages.empty())
    throw InputError("row {} has a prompt of tokens, and a classifier needs its text", task.row);
  const Tokenizer& tokenizer = model_.tokenizer;
  Json prompt = parse_json(task.messages, "a prompt");
  // The opening of an episode may hold what its environment has written.
  if (!sample.turns.empty()) make_plain(tokenizer, prompt);
  std::vector<std::int32_t> ids;
  if (prompt.is_string()) {
    const std::string text = prompt.get<std::string>() + as_plain_text(tokenizer, sample.text);
    ids = encode_marked(tokenizer, text, /*add_special_tokens=*/true);
    // Text that spells out the begin token does not get a second one.
    if (ids.size() > 1 && ids[0] == ids[1] && tokenizer.is_special(ids[0])) ids.erase(ids.begin());
  } else {
    if (!template_)
      throw InputError("the prompts are lists of messages, but it has no chat template. Give it a chat_template.jinja");
    Json turns = sample.messages.empty() ? Json::array({{{"role", "assistant"}, {"content", sample.text}}})
                                         : parse_json(sample.messages, "an episode");
    make_plain(tokenizer, turns);
    if (!prompt.empty() && prompt.back()["role"] == "assistant" && !turns.empty()) {
      // The sample goes on with that message.
      turns.front()["content"] = prompt.back().value("content", "") + turns.front().value("content", "");
      prompt.erase(prompt.size() - 1);
    }
    prompt.insert(prompt.end(), turns.begin(), turns.end());
    ids = encode_marked(tokenizer, template_->render(prompt, false));
  }
  while (ids.size() > 1 && padding_ == ids.back()) ids.pop_back();
  if (ids.empty() || std::ranges::max(ids) >= model_.spec.vocabulary)
    throw InputError("its tokenizer gives row {} no tokens, or one beyond its embeddings", task.row);
  return ids;
}

}  // namespace troupe
