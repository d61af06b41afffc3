#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/data/dataset.hpp>
#include <troupe/engine/data/row.hpp>
#include <troupe/engine/reward/rewards.hpp>
#include <troupe/io/formats/jsonl.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// In the local time zone.
std::chrono::year_month_day today();

/// The prompt in `field` of a line, checked. Throws InputError, ending in `mend`.
Json prompt_of(const JsonRow& line, const std::string& field, std::string_view mend);

/// Turns text into the ids that a model takes.
class PromptEncoder {
 public:
  /// `tools` are the schemas for the template, or null. It sees one `date`, so that no prompt changes at midnight.
  explicit PromptEncoder(const Model& model, Json tools = nullptr, std::chrono::year_month_day date = today())
      : model_(model), tools_(std::move(tools)), date_(date) {}

  /// Text is used as it is; messages go through the chat template. Throws InputError, naming `where`.
  std::vector<std::int32_t> prompt(const Json& prompt, std::string_view where);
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
