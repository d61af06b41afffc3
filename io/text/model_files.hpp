#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include <troupe/io/formats/json.hpp>

namespace troupe {

/// Troupe reads these files beside a model's config and weights, if the model has them.
inline constexpr std::array text_files = {"generation_config.json", "tokenizer.json",
                                          "tokenizer_config.json",  "special_tokens_map.json",
                                          "chat_template.jinja",    "additional_chat_templates/tool_use.jinja"};

/// Other programs need these files to load a model that has a vision tower. A model that is written keeps them.
inline constexpr std::array processor_files = {"chat_template.json", "preprocessor_config.json",
                                               "processor_config.json", "video_preprocessor_config.json"};

/// Other programs' tokenizers read these files, which are not downloaded. A model that is written keeps them.
inline constexpr std::array foreign_text_files = {"added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model"};

/// The bytes of a model's text_files, processor_files and foreign_text_files. They are read once, so that nothing that
/// happens to the folder later on reaches a run. A copy shares the bytes.
class ModelFiles {
 public:
  using Bytes = std::shared_ptr<const std::string>;

  ModelFiles() = default;
  /// Reads the files. Throws InputError.
  explicit ModelFiles(fs::path folder);

  /// Returns the folder that the files came from, for messages.
  const fs::path& folder() const { return folder_; }
  const std::map<std::string, Bytes>& by_name() const { return files_; }
  /// Returns the file's bytes, or null if the model has no such file.
  const std::string* find(const std::string& name) const;
  /// Returns the file as JSON, or an empty object if the model has none. Throws InputError.
  Json object(const std::string& name) const;

  void put(const std::string& name, std::string bytes) {
    files_[name] = std::make_shared<std::string>(std::move(bytes));
  }
  /// Lays an adapter's files over its base model's. A tokenizer replaces all that belongs to the base's.
  void overlay(const ModelFiles& adapter);

 private:
  fs::path folder_;
  std::map<std::string, Bytes> files_;
};

}  // namespace troupe
