#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/reward/rewards.hpp>
#include <troupe/engine/sources/dataset.hpp>
#include <troupe/engine/sources/row.hpp>
#include <troupe/io/formats/jsonl.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// In the local time zone.
std::chrono::year_month_day today();

/// The prompt in `field` of a line, checked. Throws InputError, ending in `mend`.
Json prompt_of(const JsonRow& line, const std::string& field, std::string_view mend);

/// Adds the special token with which the chat template ends the assistant's turn to the model's end tokens. A base
/// model such as Qwen2.5's has a template, but names only the end of a document.
void add_end_of_turn(Model& model);

/// Turns text into the ids that a model takes.
class PromptEncoder {
 public:
  /// `tools` are the schemas for the template, or null. It sees one `date`, so that no prompt changes at midnight.
  explicit PromptEncoder(const Model& model, Json tools = nullptr, std::chrono::year_month_day date = today())
      : model_(model), tools_(std::move(tools)), date_(date) {}

  /// Text is used as it is; messages go through the chat template. Throws InputError, naming the row.
  std::vector<std::int32_t> prompt(const Row& row);
  /// Text that follows a prompt.
  std::vector<std::int32_t> continuation(std::string_view text, std::string_view where) const;

 private:
  void check_ids(const std::vector<std::int32_t>& ids, std::string_view where) const;

  const Model& model_;
  Json tools_;
  std::chrono::year_month_day date_;
  // Read on first use: a template that cannot be parsed is no obstacle to text prompts.
  std::optional<ChatTemplate> template_;
};

}  // namespace troupe
