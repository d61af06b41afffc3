#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <span>

#include <troupe/io/text/bpe/document.hpp>

namespace troupe::bpe {

/// Undoes GPT-2's spelling of each byte as a visible character; a token outside that alphabet stands for itself.
std::string spelling_to_bytes(std::string_view token);

/// The vocabulary and the merges, which turn one word into ids.
class Model {
  struct Symbol {
    std::int32_t id;
    std::int32_t previous;
    std::int32_t next;
  };
  struct Candidate {
    std::int32_t rank;
    std::int32_t left;
    std::int32_t merged;
    auto operator<=>(const Candidate&) const = default;
  };

 public:
  /// Buffers that one thread reuses from word to word.
  struct Scratch {
    std::vector<Symbol> symbols;
    std::vector<Candidate> heap;
    std::string spelling;
  };

  /// Unless the model is `byte_level`, a word starts as characters, and one that the vocabulary lacks as tokens like
  /// `<0xE2>`.
  Model(const Section& settings, Vocabulary vocabulary, std::span<const std::string> merges, bool byte_level);

  /// Appends the ids of a word of n raw bytes, in O(n log n).
  void encode(std::string_view word, Scratch& scratch, std::vector<std::int32_t>& ids) const;

  std::optional<std::int32_t> find(std::string_view token) const;
  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  static constexpr std::int32_t none = -1;

  struct Merge {
    std::int32_t left = none;
    std::int32_t right = none;
    std::int32_t rank = none;
    std::int32_t merged = none;
  };

  void add_merges(const Section& where, std::span<const std::string> merges);
  /// Returns the slot that holds a pair, or the empty one where it belongs.
  std::size_t slot(std::int32_t left, std::int32_t right) const;
  static void add_symbol(std::int32_t id, std::vector<Symbol>& symbols);
  void start_with_bytes(std::string_view word, std::vector<Symbol>& symbols) const;
  void start_with_characters(std::string_view word, std::vector<Symbol>& symbols) const;
  void merge_symbols(Scratch& scratch) const;

  Vocabulary vocabulary_;
  /// The table uses open addressing and is at most half full, since encoding is mostly lookups here.
  std::vector<Merge> merges_;
  std::array<std::int32_t, 256> byte_ids_{};
  std::int32_t unknown_id_ = none;
  bool byte_level_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace troupe::bpe
