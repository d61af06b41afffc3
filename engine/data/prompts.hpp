#pragma once

#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/reward/rewards.hpp>
#include <troupe/io/formats/jsonl.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// One row of the data, before the tokenizer.
struct Row {
  /// Text, or a list of messages.
  Json prompt;
  std::string answer;
  /// "file, line N"
  std::string where;
};

/// The prompt in `field` of a line, checked. Throws InputError, ending in `mend`.
Json prompt_of(const JsonRow& line, const std::string& field, std::string_view mend);

/// Reads and checks every row, with no need for the model. Throws InputError.
std::vector<Row> read_rows(const fs::path& path, const RunConfig::Data& data, Reward::Answer answer);

/// Turns text into the ids that a model takes.
class PromptEncoder {
 public:
  explicit PromptEncoder(const Model& model) : model_(model) {}

  /// Text is used as it is; messages go through the chat template. Throws InputError, naming `where`.
  std::vector<std::int32_t> prompt(const Json& prompt, std::string_view where);
  /// Text that follows a prompt.
  std::vector<std::int32_t> continuation(std::string_view text, std::string_view where) const;

 private:
  void check_ids(const std::vector<std::int32_t>& ids, std::string_view where) const;

  const Model& model_;
  // Read on first use: a template that cannot be parsed is no obstacle to text prompts.
  std::optional<ChatTemplate> template_;
};

struct Prompt {
  /// Its place among the rows of the file, from 0.
  std::int64_t row = 0;
  std::vector<std::int32_t> ids;
  std::string answer;
};

struct Dataset {
  std::vector<Prompt> prompts;
  std::int64_t skipped = 0, longest = 0;
};

/// Skips and counts the prompts of over `limit` tokens.
Dataset encode_rows(const std::vector<Row>& rows, PromptEncoder& encoder, std::int64_t limit);

/// The numbers from 0 to `count` - 1, in an order that depends on `seed` and `stream` alone.
std::vector<std::size_t> shuffled(std::size_t count, std::int64_t seed, std::int64_t stream);

}  // namespace troupe
