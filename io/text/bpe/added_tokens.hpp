#pragma once

#include <bitset>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

namespace troupe::bpe {

struct AddedToken {
  std::int32_t id;
  bool lstrip;       ///< The token takes the white space before it.
  bool rstrip;       ///< The token takes the white space after it.
  bool single_word;  ///< The token does not match next to a word character.
};

/// Tokens that are cut out of the text whole, before any merging.
class AddedTokens {
 public:
  void add(std::string_view content, const AddedToken& token);

  /// Returns the size of all tokens, with the bytes that several start with counted once.
  std::size_t distinct_bytes() const { return trie_.size() - 1; }

  /// Walks a valid UTF-8 text: the leftmost, longest tokens go to `ids`, and the text between them to `between`.
  void split(std::string_view text, std::vector<std::int32_t>& ids,
             const std::function<void(std::string_view)>& between) const;

 private:
  struct Node {
    std::map<char, std::size_t> children;
    std::optional<AddedToken> token;
  };
  struct Match {
    const AddedToken* token = nullptr;
    std::size_t size = 0;
  };

  Match longest_prefix(std::string_view text) const;

  std::vector<Node> trie_ = std::vector<Node>(1);
  std::bitset<256> first_bytes_;
};

}  // namespace troupe::bpe
