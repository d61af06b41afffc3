#pragma once

#include <troupe/models/model_folder.hpp>

/// A critic or a reward model is a language model whose output layer has made way for a value head.
namespace troupe {

/// With these overrides, open_model() opens a classifier's folder, which has no output layer.
inline constexpr const char* classifier_overrides = R"({"tie_word_embeddings": true})";

/// Whether the model's files have the head of a sequence classifier.
bool has_score_tensor(const Model& model);

/// Turns a language model into a sequence classifier with one output, as transformers saves one. Its head is the one
/// in its files, or else zeros. Throws InputError for a head of another form.
Model with_value_head(Model model);

}  // namespace troupe
