#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/sections/data.hpp>
#include <troupe/engine/reward/rewards.hpp>
#include <troupe/engine/sources/row.hpp>
#include <troupe/io/formats/fields.hpp>
#include <troupe/io/formats/table.hpp>
#include <troupe/io/text/prompt_template.hpp>
#include <troupe/io/text/regex.hpp>

namespace troupe {

/// What the run needs of each row.
struct RowNeeds {
  Reward::Answer answer = Reward::Answer::optional;
  /// Whether the run needs Row::fields.
  bool fields = false;
  /// It returns why the reward cannot score a row, or an empty string. Threads call it at once.
  std::function<std::string(std::string_view source, std::string_view answer)> objection;
  /// Returns the fields that a row of this data source must have.
  std::function<std::vector<std::string>(std::string_view source)> required_fields;
  /// Whether the run needs Row::completion.
  bool completion = false;
  /// An agent reads the row itself. An environment's observation may stand in for a missing prompt.
  enum class PromptUse : std::uint8_t { required, optional, none } prompt = PromptUse::required;
};

/// Returns TRL's columns `chat_template_kwargs` and `tools`, as one object in text. It is empty if the row has neither.
std::string template_arguments_of(Fields& row);

/// Where the rows of a file have their prompt, answer and source: as verl or TRL lay them out, or as the config says.
class Layout {
 public:
  /// Throws InputError for a template or pattern that is not valid.
  Layout(const RunConfig& config, RowNeeds needs);

  Columns columns() const;
  /// Chooses a file's answer field by its first row, so that a row that lacks it is named and gets no other in its
  /// place.
  void settle(Fields first_row);
  /// Reads one row. Threads may call it at once. Throws InputError.
  Row read(Fields row) const;

 private:
  Json prompt_of(Fields& row, const std::string& field) const;
  /// Returns the prompt and the completion of a row for `sft`.
  std::pair<Json, Json> demonstration_of(Fields& row) const;
  /// Returns the index of the first candidate that the row has, even as null, or else the number of candidates.
  std::size_t answer_candidate(Fields& row) const;
  std::string answer_of(Fields& row) const;

  DataConfig data_;
  RowNeeds needs_;
  std::optional<PromptTemplate> template_;
  std::optional<Regex> pattern_;
  /// These are the candidates for the answer field, the likeliest first, and the one that is chosen for the file.
  std::vector<std::string> answer_fields_;
  std::size_t chosen_ = 0;
};

}  // namespace troupe
