#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include <troupe/io/text/bpe/replacement.hpp>
#include <troupe/io/text/regex.hpp>

namespace troupe::bpe {

/// Cuts text into the words that merges never cross.
class PreTokenizer {
 public:
  using Sink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const Section& settings);

  /// Gives `sink` each word of a valid UTF-8 text, as raw bytes. Throws InputError if `budget` does not last.
  /// `first` is whether nothing, not even an added token, comes before this text.
  void split(std::string_view text, bool first, Regex::Budget& budget, const Sink& sink) const {
    split_from(0, text, first, budget, sink);
  }

  /// Whether the vocabulary spells bytes as GPT-2 does. If not, it spells text.
  bool is_byte_level() const { return byte_level_; }

 private:
  /// What becomes of a pattern's matches.
  enum class Behavior : std::uint8_t { isolated, removed, merged_with_previous, merged_with_next, contiguous };

  struct Step {
    std::optional<Regex> pattern;
    Behavior behavior = Behavior::isolated;
    bool invert = false;
    /// Before the pattern is matched, this string replaces each space, and may be put before a text that does not start
    /// with it.
    std::string space = " ";
    Prepend prepend = Prepend::never;
  };

  void add(const Section& settings);
  void add_split(const Section& settings);
  void add_metaspace(const Section& settings);
  void split_from(std::size_t step_index, std::string_view text, bool first, Regex::Budget& budget,
                  const Sink& sink) const;

  std::string source_;
  std::vector<Step> steps_;
  bool byte_level_ = false;
  bool metaspace_ = false;
};

}  // namespace troupe::bpe
