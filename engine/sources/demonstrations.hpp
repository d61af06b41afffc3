#pragma once

#include <troupe/engine/sources/prompts.hpp>

namespace troupe {

/// Turns the rows of `sft` into a prompt and one finished sample. Threads may share one.
///
/// Each turn of the assistant is trained as the chat template writes it when it is the last, after the messages before
/// it. Most templates never change what they have written, and the turns are then one sequence. Where one does, as by
/// dropping earlier reasoning, the next turn is a branch.
class Demonstrations {
 public:
  /// `encoder` must outlive it.
  explicit Demonstrations(const PromptEncoder& encoder);

  /// Sets the ids and the sample of `prompt`. Throws InputError, naming the row.
  void encode(const Row& row, Prompt& prompt) const;

 private:
  void encode_text(const Row& row, const std::string& completion, Prompt& prompt) const;
  void encode_messages(const Row& row, const Json& completion, Prompt& prompt) const;
  /// Counts the tokens of a rendering up to the one that ends its last turn, which begins at `start`.
  std::size_t end_of_turn(std::span<const std::int32_t> ids, std::size_t start) const;

  const PromptEncoder& encoder_;
  const Model& model_;
  /// It follows a completion that is text.
  std::optional<std::int32_t> end_token_;
};

}  // namespace troupe
