#pragma once

#include <optional>

#include <troupe/io/text/bpe/replacement.hpp>

namespace troupe::bpe {

/// What a token stands for in the middle of a text.
struct Piece {
  std::string bytes;
  /// Whether the token is spelled like `<0xE2>`.
  bool is_byte = false;
};

/// Turns tokens back into text. What depends on a token alone is worked out once, so a sampler can follow its text a
/// token at a time.
class Decoder {
 public:
  Decoder(const Section& settings, bool byte_level);

  Piece piece_of(std::string_view token) const;

  /// Returns valid UTF-8, from the first `limit` bytes of the pieces, and without the space that encoding put before
  /// the text.
  std::string join(const std::vector<const Piece*>& pieces, std::size_t limit) const;

 private:
  void add(const Section& settings);

  bool byte_level_;
  std::optional<Replacement> spaces_;
  bool byte_fallback_ = false;
  bool fused_ = false;
  /// "Metaspace" takes every space out of the first token, and "Strip" some from the start of the text.
  bool strips_first_token_ = false;
  std::size_t stripped_spaces_ = 0;
};

}  // namespace troupe::bpe
