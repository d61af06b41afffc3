#pragma once

#include <chrono>
#include <mutex>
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

/// Returns the date in the local time zone.
std::chrono::year_month_day today();

/// Returns the prompt in `field` of a line, checked. Throws InputError, ending in `mend`.
Json prompt_of(const JsonRow& line, const std::string& field, std::string_view mend);

/// Adds the special token with which the chat template ends the assistant's turn to the model's end tokens. A base
/// model such as Qwen2.5's has a template, but names only the end of a document.
void add_end_of_turn(Model& model);

/// Turns text into the ids that a model takes. Threads may share one.
class PromptEncoder {
 public:
  /// `tools` are the schemas for the template, or null. It sees one `date`, so that no prompt changes at midnight.
  explicit PromptEncoder(const Model& model, Json tools = nullptr, std::chrono::year_month_day date = today())
      : model_(model), tools_(std::move(tools)), date_(date) {}

  /// Text is used as it is; messages go through the chat template. Throws InputError, naming the row.
  std::vector<std::int32_t> prompt(const Row& row) const;
  /// Returns the text from which the model goes on, for a prompt of messages.
  std::string prompt_text(const Row& row) const;
  /// Returns the text of a conversation of this row, as the chat template writes it.
  std::string render(const Row& row, const Json& messages, bool add_generation_prompt) const;
  /// Encodes text that follows a prompt.
  std::vector<std::int32_t> continuation(std::string_view text, std::string_view where) const;

  void check_ids(const std::vector<std::int32_t>& ids, std::string_view where) const;
  const Model& model() const { return model_; }

 private:
  /// Returns what `write` makes of the template and the row's arguments for it.
  std::string with_template(const Row& row,
                            const std::function<std::string(const ChatTemplate&, const Json&)>& write) const;

  const Model& model_;
  Json tools_;
  std::chrono::year_month_day date_;
  // The template is read on first use, so one that cannot be parsed is no obstacle to text prompts.
  mutable std::optional<ChatTemplate> template_;
  mutable std::mutex mutex_;
};

}  // namespace troupe
