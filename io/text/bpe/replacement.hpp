#pragma once

#include <troupe/io/text/bpe/document.hpp>

namespace troupe::bpe {

/// Puts one character in the place of another, as SentencePiece does with `▁` and the space.
struct Replacement {
  std::string from, to;

  /// Reads a normalizer or a decoder of the type "Replace".
  static Replacement read(const Section& settings);

  std::string apply(std::string_view text) const;
};

/// Which pieces of a text a "Metaspace" step starts with a space.
enum class Prepend : std::uint8_t { always, first, never };

Prepend read_prepend(const Section& metaspace);

}  // namespace troupe::bpe
