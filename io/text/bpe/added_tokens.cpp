#include <algorithm>

#include <troupe/io/text/bpe/added_tokens.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::bpe {
namespace {

bool touches_word(std::string_view before, std::string_view after) {
  // This is Unicode's definition of \w, which is wider than PCRE2's.
  static const Regex word(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  return (!before.empty() && word.search(before.substr(before.size() - last_char(before).size))) ||
         (!after.empty() && word.search(after.substr(0, first_char(after).size)));
}

}  // namespace

void AddedTokens::add(std::string_view content, const AddedToken& token) {
  first_bytes_.set(static_cast<unsigned char>(content.front()));
  std::size_t node = 0;
  for (const char byte : content) {
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) trie_.emplace_back();
  }
  trie_[node].token = token;
}

AddedTokens::Match AddedTokens::longest_prefix(std::string_view text) const {
  Match match;
  if (!first_bytes_[static_cast<unsigned char>(text.front())]) return match;
  const Node* node = &trie_.front();
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto child = node->children.find(text[i]);
    if (child == node->children.end()) break;
    node = &trie_[child->second];
    if (const auto& token = node->token) match = {&*token, i + 1};
  }
  return match;
}

void AddedTokens::split(std::string_view text, std::vector<std::int32_t>& ids,
                        const std::function<void(std::string_view)>& between) const {
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t start = at;
    const auto [token, size] = longest_prefix(text.substr(start));
    at += std::max<std::size_t>(size, 1);
    if (token == nullptr || (token->single_word && touches_word(text.substr(0, start), text.substr(at)))) continue;
    // As in the reference, a token of white space still matches inside what `rstrip` took, so `done` can be ahead.
    std::string_view gap = text.substr(done, start - std::min(start, done));
    if (token->lstrip) gap = trim_end(gap);
    if (!gap.empty()) between(gap);
    ids.push_back(token->id);
    done = token->rstrip ? text.size() - trim_start(text.substr(std::max(at, done))).size() : at;
  }
  if (done < text.size()) between(text.substr(done));
}

}  // namespace troupe::bpe
