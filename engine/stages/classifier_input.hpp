#pragma once

#include <optional>

#include <troupe/engine/trajectory/group.hpp>
#include <troupe/io/text/chat_template.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// Writes a prompt and a sample as a reward model reads them.
class ClassifierInput {
 public:
  /// `model` must outlive it. Its template sees this `date`, so that no score changes at midnight. Throws InputError.
  ClassifierInput(const Model& model, std::chrono::year_month_day date);

  /// Returns the tokens up to the one that is scored, which as in transformers is the last that is no padding. What the
  /// policy has written never becomes a special token. Throws InputError.
  std::vector<std::int32_t> encode(const Task& task, const Trajectory& sample) const;

 private:
  const Model& model_;
  std::optional<ChatTemplate> template_;
  Json padding_;
};

}  // namespace troupe
