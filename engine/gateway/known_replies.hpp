#pragma once

#include <map>

#include <troupe/engine/episodes/episode.hpp>
#include <troupe/engine/tools/dialogue.hpp>

namespace troupe {

/// Knows the replies of one episode when its client sends them back, so that a prompt goes on from the sampled ids.
///
/// A chat is known by a digest of its tools, its template's variables and its messages. In the assistant's messages,
/// white space, the layout of JSON and the ids of calls do not count. So no message is stored.
class KnownReplies {
 public:
  /// These must outlive it.
  KnownReplies(const Dialogue& dialogue, const Episode& episode) : dialogue_(dialogue), episode_(episode) {}

  struct ChatPrompt {
    std::vector<std::int32_t> ids;
    /// It is that of all that precedes the reply's message.
    std::uint64_t digest = 0;
  };

  /// Renders only what follows the last reply that it knows. No text of the chat becomes a special token.
  ChatPrompt prompt_of(const Chat& chat) const;
  /// `reply` is the whole message, with any beginning that the client gave it.
  void add(std::uint64_t digest, const Json& reply, std::int64_t turn);

  /// Encodes only what follows the sampled tokens that the text spells.
  std::vector<std::int32_t> prompt_of(std::string_view text, bool add_special_tokens) const;
  void add(std::string_view text, std::int64_t turn);

 private:
  struct Entry {
    std::int64_t turn;
    /// It is the checksum of the content as it was given, which tells apart replies that differ only in layout.
    std::uint64_t spelling;
  };

  std::optional<std::int64_t> find(std::uint64_t digest, const Json& message) const;
  /// Returns the turn's prompt, its sampled tokens as far as `rest` spells them, and the tokens of what is left.
  std::optional<std::vector<std::int32_t>> go_on_from(std::int64_t turn, std::string_view rest) const;

  const Dialogue& dialogue_;
  const Episode& episode_;
  std::multimap<std::uint64_t, Entry> replies_;
  /// These are the turns of each text prompt, by its length and its checksum.
  std::map<std::size_t, std::multimap<std::uint64_t, std::int64_t>> texts_;
};

}  // namespace troupe
