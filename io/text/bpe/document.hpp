#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <troupe/io/formats/json.hpp>

namespace troupe::bpe {

struct TokenHash : std::hash<std::string_view> {
  using is_transparent = void;
};

using Vocabulary = std::unordered_map<std::string, std::int32_t, TokenHash, std::equal_to<>>;

/// A `tokenizer.json`, with its two huge members kept out of the JSON tree because building that dominates start-up.
struct Document {
  Json settings = Json::object();
  Vocabulary vocabulary;
  std::vector<std::string> merges;  ///< Each merge is "left right", whichever form the file has.
};

Document read_document(std::string_view text, std::string_view source);

/// A value of the settings, possibly absent, whose errors name the file and the path to it.
class Section {
 public:
  Section(const Json& root, std::string_view source) : value_(&root), source_(source) {}

  Section operator[](const std::string& key) const;
  /// Returns the members of a list, or none if it is absent. Fails for a list of over `most`.
  std::vector<Section> items(std::size_t most = 1024) const;

  /// Whether the value is there. Null counts as absent.
  bool present() const { return value_ != nullptr && !value_->is_null(); }
  bool equals(const Json& other) const { return present() && *value_ == other; }
  bool flag(bool fallback) const;
  std::string text() const;
  /// Returns the value, which must be a string of one character.
  std::string character() const;
  std::int32_t id() const;
  std::string type() const { return (*this)["type"].text(); }
  std::string_view source() const { return source_; }

  /// Throws InputError for a damaged file; `problem` continues a sentence about this value.
  [[noreturn]] void fail(std::string_view problem) const;
  /// Throws InputError for a sound file that needs more than is supported.
  [[noreturn]] void refuse(std::string_view supported) const;
  [[noreturn]] void refuse_type(std::string_view supported) const { (*this)["type"].refuse(supported); }

 private:
  Section(const Json* value, std::string_view source, std::string path);

  const Json* value_;
  std::string_view source_;
  std::string path_;
};

}  // namespace troupe::bpe
