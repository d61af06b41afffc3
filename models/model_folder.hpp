#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/text/model_files.hpp>
#include <troupe/io/text/tokenizer.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// All of a model's folder but the weights that Troupe computes with, with the changes that a run makes to it.
struct ModelSettings {
  ModelFiles files;
  /// This is the text of config.json, with any overrides.
  std::string config;
  /// A sample ends at these ids.
  std::vector<std::int32_t> end_tokens;
  /// This template replaces the folder's, unless it is empty.
  std::string chat_template;
  /// No module uses these tensors, such as those of a vision tower. Every export has them unchanged. A run keeps
  /// them in memory, so that saving never depends on the model's folder.
  TensorSources carried;
};

/// A Hugging Face folder, checked, with everything but its weights in memory.
struct Model : ModelSettings {
  ModelSpec spec;
  Tokenizer tokenizer;
  /// They are in the order of `spec.weights`, and empty if the model was opened without them.
  TensorSources weights;
  /// It holds variables for the chat template, as the text of a JSON object, or is empty.
  std::string template_arguments;
};

/// Opens a model, whose end tokens are all that config.json, generation_config.json or tokenizer_config.json names. The
/// files of `adapters` are laid over the folder's, the first on top. Throws InputError, naming the file and what is
/// wrong with it.
Model open_model(const fs::path& folder, bool with_weights = true, std::string_view config_overrides = {},
                 const std::vector<fs::path>& adapters = {});

/// A model without its weights, for a process that cannot see its folder.
struct ModelText {
  struct File {
    std::string name, bytes;

    TROUPE_WIRE(name, bytes)
  };

  std::string config;
  /// These are the tokenizer, the chat template and their settings.
  std::vector<File> files;
  /// They are spelled as in the files.
  std::vector<std::string> weight_names;
  std::vector<std::int32_t> end_tokens;
  bool has_value_head = false, has_tensor_per_expert = false;

  TROUPE_WIRE(config, files, weight_names, end_tokens, has_value_head, has_tensor_per_expert)
};

ModelText text_of(const Model& model);
Model model_from(const ModelText& text);
/// This needs none of the text's files.
ModelSpec spec_from(const ModelText& text);

/// Writes the tokenizer, the template, and a generation_config.json that lists all the end tokens.
void write_text_files(const fs::path& folder, const ModelSettings& settings);

/// Makes a new folder that transformers loads once it has a model.safetensors too, of this `dtype` as PyTorch spells
/// it.
void write_model_settings(const fs::path& folder, const ModelSettings& settings, const std::string& dtype);

}  // namespace troupe
