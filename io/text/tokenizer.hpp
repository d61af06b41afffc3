#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/files.hpp>

namespace troupe {

/// BPE as a `tokenizer.json` describes it: byte-level, or over characters with bytes to fall back on. Copies share
/// their tables, and threads may share one object.
///
/// A byte-level file may have `Split` and `Digits` before its `ByteLevel` step. One with byte fallback has `Metaspace`,
/// or the normalizers `Prepend` and `Replace`, and may decode with `ByteFallback`, `Fuse` and `Strip`.
class Tokenizer {
 public:
  /// Reads a tokenizer.json. Throws an InputError that names any part of the file that is not supported.
  static Tokenizer from_file(const fs::path& path);
  /// `source` names the text in errors. `declared` are further tokens, as declared_tokens() gives them.
  static Tokenizer from_json(std::string_view text, std::string_view source, std::string_view declared = {});

  /// Returns the text's token ids. Added tokens in the text are always matched, and broken UTF-8 reads as U+FFFD.
  /// `add_special_tokens` puts the post-processor's tokens around the text; a rendered chat has them already.
  std::vector<std::int32_t> encode(std::string_view text, bool add_special_tokens) const;

  /// Returns the tokens' text, which is always valid UTF-8. An id outside the vocabulary gives nothing. `limit` cuts
  /// the tokens' bytes, as token_bytes() gives them, before they become text.
  std::string decode(std::span<const std::int32_t> ids, bool skip_special, std::size_t limit = std::string::npos) const;

  /// Returns the token's bytes as in the middle of a text, while decode() may drop a space at the start. They may be
  /// part of a character, and are empty for an id outside the vocabulary.
  std::string_view token_bytes(std::int32_t id) const;

  bool is_special(std::int32_t id) const;

  /// Returns the id of a token as the file spells it, such as `<|im_end|>` or `Ġthe`.
  std::optional<std::int32_t> find(std::string_view token) const;

  /// Returns the highest id plus 1.
  std::int32_t size() const;

 private:
  class Pipeline;
  explicit Tokenizer(std::shared_ptr<const Pipeline> pipeline);

  std::shared_ptr<const Pipeline> pipeline_;
};

}  // namespace troupe
