#pragma once

#include <troupe/engine/reward/grader.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/text/prompt_template.hpp>
#include <troupe/io/text/regex.hpp>

namespace troupe {

/// How a reward of the type `judge` asks an OpenAI-compatible chat endpoint, and reads its reply. Threads may share
/// one.
class Judge {
 public:
  /// Throws InputError, which names no run file.
  explicit Judge(const RewardConfig& settings);

  std::string url() const;
  /// Returns the fields of a row that the template uses.
  std::vector<std::string> row_fields() const;
  /// Returns the body of the request. `prompt` is for a task that has only tokens. Throws InputError if the row lacks a
  /// field.
  std::string request(const Task& task, const Trajectory& sample, const std::string& prompt,
                      const std::string& completion) const;
  /// Returns the text of an answer. Throws Error if it is no chat completion.
  static std::string reply_in(const Json& answer);
  /// A reply in which the pattern finds no number gives no score.
  Score score(const std::string& reply) const;

 private:
  std::string as_data(std::string text) const;

  RewardConfig settings_;
  PromptTemplate template_;
  Regex pattern_, markup_;
  Json parameters_;
};

}  // namespace troupe
