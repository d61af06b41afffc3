#include <algorithm>
#include <cmath>
#include <ranges>

#include <fmt/ranges.h>

#include <troupe/engine/gateway/known_replies.hpp>
#include <troupe/io/calls/call.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/text/plain_text.hpp>
#include <troupe/io/text/reasoning.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

/// Returns the same text for any order of the keys, and for 1 as for 1.0.
std::string canonical(const Json& value) {
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  if (value.is_primitive()) return to_text(value);
  std::vector<std::string> parts;
  for (const auto& [key, member] : value.items()) parts.push_back(to_text(key) + canonical(member));
  if (value.is_object()) std::ranges::sort(parts);
  return fmt::format("{}({})", value.type_name(), fmt::join(parts, ","));
}

std::string without_layout(std::string_view text) {
  text = trim(text);
  if (text.starts_with('{') || text.starts_with('[')) {
    if (const std::optional<Json> json = parse_answer(text)) return canonical(*json);
  }
  std::string words;
  for (const char byte : text) {
    const bool is_space = byte == ' ' || (byte >= '\t' && byte <= '\r');
    if (!is_space || !words.ends_with(' ')) words += is_space ? ' ' : byte;
  }
  return words;
}

std::uint64_t digest_after(std::uint64_t before, const Json& message) {
  const auto& content = message["content"].get_ref<const std::string&>();
  std::string text = fmt::format("{} {} ", before, message["role"].get_ref<const std::string&>());
  if (message["role"] != "assistant") return text_checksum(text + to_text(message.value("name", "")) + content);
  // A client may put the reasoning back into the content.
  const Reasoned parts = split_reasoning(content);
  text += without_layout(message.value("reasoning_content", std::string(parts.reasoning))) + '\n' +
          without_layout(parts.rest);
  for (const Json& call : message.value("tool_calls", Json::array())) text += '\n' + canonical(call["function"]);
  return text_checksum(text);
}

/// Returns the digest of the chat before each of its messages, and then that of all.
std::vector<std::uint64_t> digests_of(const Chat& chat) {
  std::vector digests{text_checksum(canonical(chat.tools) + (chat.arguments.empty() ? "" : canonical(chat.arguments)))};
  for (const Json& message : chat.messages) digests.push_back(digest_after(digests.back(), message));
  return digests;
}

std::uint64_t spelling_of(const Json& message) {
  return text_checksum(message["content"].get_ref<const std::string&>());
}

}  // namespace

std::optional<std::int64_t> KnownReplies::find(std::uint64_t digest, const Json& message) const {
  std::optional<std::pair<bool, std::int64_t>> best;
  for (auto [known, end] = replies_.equal_range(digest); known != end; ++known) {
    const auto [turn, spelling] = known->second;
    if (!episode_.is_dropped(turn))
      best = std::max(best, std::optional(std::pair(spelling == spelling_of(message), turn)));
  }
  return best ? std::optional(best->second) : std::nullopt;
}

KnownReplies::ChatPrompt KnownReplies::prompt_of(const Chat& chat) const {
  const std::vector<std::uint64_t> digests = digests_of(chat);
  const std::size_t whole_messages = chat.messages.size() - (chat.continues ? 1 : 0);
  if (const auto turn = chat.continues ? find(digests.back(), chat.messages.back()) : std::nullopt;
      turn && episode_.completion_of(*turn).stop == Stop::length)
    return {episode_.ids_of(*turn), digests[whole_messages]};
  for (std::size_t reply = whole_messages; reply-- > 0;) {
    const std::optional<std::int64_t> turn = find(digests[reply + 1], chat.messages[reply]);
    if (!turn) continue;
    std::vector<std::int32_t> ids = episode_.ids_of(*turn);
    const auto more = dialogue_.continuation(chat, reply, ids.back());
    if (!more) continue;
    ids.insert(ids.end(), more->begin(), more->end());
    return {std::move(ids), digests[whole_messages]};
  }
  Chat plain = chat;
  for (Json* part : {&plain.messages, &plain.tools, &plain.arguments}) make_plain(dialogue_.tokenizer(), *part);
  return {dialogue_.prompt(plain), digests[whole_messages]};
}

void KnownReplies::add(std::uint64_t digest, const Json& reply, std::int64_t turn) {
  replies_.emplace(digest_after(digest, reply), Entry{turn, spelling_of(reply)});
}

std::optional<std::vector<std::int32_t>> KnownReplies::go_on_from(std::int64_t turn, std::string_view rest) const {
  const Tokenizer& tokenizer = dialogue_.tokenizer();
  std::vector<std::int32_t> ids = episode_.prompt_of(turn);
  const std::size_t before = ids.size();
  const std::vector<std::int32_t>& sampled = episode_.completion_of(turn).tokens;
  const std::string_view whole = rest;
  for (const std::int32_t token : sampled) {
    if (!rest.starts_with(tokenizer.token_bytes(token))) break;
    rest.remove_prefix(tokenizer.token_bytes(token).size());
    ids.push_back(token);
  }
  // A text that only begins like the completion is better tokenized as any other.
  const std::string& said = episode_.completion_of(turn).text;
  const std::size_t matched = ids.size() - before;
  if (matched == 0 || (matched < sampled.size() && !trim_start(whole).starts_with(trim(said)))) return std::nullopt;
  std::string spelled;
  for (const std::int32_t token : tokenizer.encode(rest, false))
    spelled += tokenizer.token_bytes(ids.emplace_back(token));
  // Some tokenizers put a space before a text.
  return spelled == rest ? std::optional(ids) : std::nullopt;
}

std::vector<std::int32_t> KnownReplies::prompt_of(std::string_view text, bool add_special_tokens) const {
  for (const auto& [length, turns] : std::views::reverse(texts_)) {
    if (length >= text.size()) continue;
    const auto [first, end] = turns.equal_range(text_checksum(text.substr(0, length)));
    for (const auto& [checksum, turn] : std::views::reverse(std::ranges::subrange(first, end))) {
      if (auto ids = episode_.is_dropped(turn) ? std::nullopt : go_on_from(turn, text.substr(length)))
        return std::move(*ids);
    }
  }
  return encode_prompt(dialogue_.tokenizer(), text, add_special_tokens);
}

void KnownReplies::add(std::string_view text, std::int64_t turn) {
  texts_[text.size()].emplace(text_checksum(text), turn);
}

}  // namespace troupe
