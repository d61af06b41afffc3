#pragma once

#include <string>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/io/text/tokenizer.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// A Hugging Face folder, checked, with everything but its weights in memory.
struct Model {
  fs::path folder;
  ModelSpec spec;
  Tokenizer tokenizer;
  /// Every id that config.json, generation_config.json or tokenizer_config.json calls an end.
  std::vector<std::int32_t> end_tokens;
  /// In the order of `spec.weights`. Empty if the model was opened without them.
  TensorSources weights;
};

/// Throws InputError, naming the file and what is wrong with it.
Model open_model(const fs::path& folder, bool with_weights = true);

/// Writes a new folder that transformers loads: `weights`, with the config, tokenizer and template of `original`.
/// Tied tensors are written once.
void write_model(const fs::path& folder, const fs::path& original, std::span<const TensorSource> weights);

}  // namespace troupe
