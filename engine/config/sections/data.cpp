#include <troupe/engine/config/declare.hpp>
#include <troupe/engine/config/run_file.hpp>

namespace troupe {
namespace {

Rule files(std::string_view key) {
  const auto prepare = [key](Json& value, const fs::path& base, std::string_view where) {
    // --set gives a number for a file named 7.
    if (value.is_number()) value = value.dump();
    if (value.is_object()) return;
    for (Json& entry : value) {
      const std::string text = entry.is_string() ? entry.get<std::string>() : "";
      if (!text.empty() && !text.starts_with(DataFiles::hub_prefix)) entry = path_setting(text, base, key, where);
    }
  };
  return {.or_one = true, .prepare = prepare};
}

}  // namespace

std::vector<Key> keys_of(DataConfig& data) {
  using namespace declare;
  const Rule any;
  return {
      {"data.train", &data.train, nullptr, files("data.train"), may_change,
       "The prompts: Parquet, Arrow, JSON Lines, a JSON array, CSV, or a folder from `save_to_disk`. Each entry is a "
       "path, a pattern such as `train-*.parquet`, or `hub:ORG/NAME[/SUBSET][:SPLIT]`. Give this or `data.task`. A "
       "resume needs the same rows, wherever they are."},
      {"data.validation", &data.validation, nullptr, files("data.validation"), may_change,
       "Held-out prompts, given in the same way."},
      {"data.task", &data.task, nullptr, one_of({"pick_word", "largest_digit"}), same,
       "A built-in task, with its own held-out prompts and reward."},
      {"data.prompt_field", &data.prompt_field, "prompt", any, same,
       "The field with the prompt: text, or a list of messages for the chat template. Dots reach into objects and "
       "lists."},
      {"data.prompt_template", &data.prompt_template, nullptr, any, same,
       "Makes the prompt's text of any fields, in place of `data.prompt_field`: `{question} Think first.`"},
      {"data.chat", &data.chat, false, any, same,
       "A text prompt goes through the chat template, as the user's message."},
      {"data.system_prompt", &data.system_prompt, nullptr, any, same,
       "A system message for each prompt that starts with none. It implies `data.chat`."},
      {"data.answer_field", &data.answer_field, nullptr, any, may_change,
       "The field that the reward compares with. Unset, it is the first that a file has of "
       "`reward_model.ground_truth`, `answer`, `solution` and `ground_truth`. A resume needs the same answers."},
      {"data.answer_pattern", &data.answer_pattern, nullptr, any, same,
       "A PCRE2 pattern that finds the answer in its field: the first match, or that match's first group."},
      {"data.completion_field", &data.completion_field, "completion", any, same,
       "Under `sft`, the field with what to train on: text, or a list of messages."},
      {"data.source_field", &data.source_field, "data_source", any, same,
       "The field that names a row's data source, where rows have one."},
      {"data.max_prompt_tokens", &data.max_prompt_tokens, 1024, from(1), same,
       "Longer prompts are skipped and counted, never cut. Shrinks to fit the model's context. Under `sft` it counts "
       "the whole row."},
      {"data.shuffle", &data.shuffle, true, any, same, "Gives each epoch its own order, from `run.seed`."},
  };
}

void complete(DataConfig& data, const Require& require) {
  const bool task = !data.task.empty();
  require(!task || (data.train.empty() && data.validation.empty()),
          "data.task brings its own prompts. Remove it, or remove data.train and data.validation");
  require(!task ||
              (data.prompt_template.empty() && data.system_prompt.empty() && data.answer_pattern.empty() && !data.chat),
          "data.task brings its own prompts. Remove data.prompt_template, system_prompt, answer_pattern and chat");
  require(data.prompt_template.empty() || data.prompt_field == "prompt",
          "data.prompt_template names its own fields. Remove data.prompt_field, and put {that field} in the template");
}

}  // namespace troupe
