#pragma once

#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/data/dataset.hpp>
#include <troupe/engine/data/row.hpp>
#include <troupe/engine/reward/rewards.hpp>
#include <troupe/io/formats/jsonl.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// The prompt in `field` of a line, checked. Throws InputError, ending in `mend`.
Json prompt_of(const JsonRow& line, const std::string& field, std::string_view mend);

/// Turns text into the ids that a model takes.
class PromptEncoder {
 public:
  /// `tools` are the schemas for the template, or null.
  explicit PromptEncoder(const Model& model, Json tools = nullptr) : model_(model), tools_(std::move(tools)) {}

  /// Text is used as it is; messages go through the chat template. Throws InputError, naming `where`.
  std::vector<std::int32_t> prompt(const Json& prompt, std::string_view where);
  /// Text that follows a prompt.
  std::vector<std::int32_t> continuation(std::string_view text, std::string_view where) const;

 private:
  void check_ids(const std::vector<std::int32_t>& ids, std::string_view where) const;

  const Model& model_;
  Json tools_;
  // Read on first use: a template that cannot be parsed is no obstacle to text prompts.
  std::optional<ChatTemplate> template_;
};

}  // namespace troupe
