#include <algorithm>
#include <ranges>
#include <set>

#include <troupe/io/text/plain_text.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

// This is U+FDD0, which Unicode sets aside for a program's own use. Text is tokenized apart on its two sides.
constexpr std::string_view seam = "\xEF\xB7\x90";

}  // namespace

std::string as_plain_text(const Tokenizer& tokenizer, std::string text) {
  // Breaking one special token may lay bare another that it overlapped.
  for (std::set<std::int32_t> broken;;) {
    const std::size_t before = broken.size();
    for (const std::int32_t token : tokenizer.encode(text, false)) {
      if (!tokenizer.is_special(token) || !broken.insert(token).second) continue;
      const std::string_view spelled = tokenizer.token_bytes(token);
      for (auto at = text.find(spelled); at != std::string::npos && !spelled.empty(); at = text.find(spelled, at + 1)) {
        text.insert(at + first_char(spelled).size, seam);
      }
    }
    if (broken.size() == before) return text;
  }
}

void make_plain(const Tokenizer& tokenizer, Json& value) {
  if (value.is_string()) value = as_plain_text(tokenizer, value);
  if (value.is_primitive()) return;
  for (Json& member : value) make_plain(tokenizer, member);
  const auto has_plain_key = [&](const auto& member) { return as_plain_text(tokenizer, member.first) == member.first; };
  if (!value.is_object() || std::ranges::all_of(value.get_ref<Json::object_t&>(), has_plain_key)) return;
  Json object = Json::object();
  for (auto& [key, member] : value.get_ref<Json::object_t&>())
    object[as_plain_text(tokenizer, key)] = std::move(member);
  value = std::move(object);
}

std::vector<std::int32_t> encode_prompt(const Tokenizer& tokenizer, std::string_view text, bool add_special_tokens) {
  const std::vector<std::int32_t> ids = tokenizer.encode(text, add_special_tokens);
  return ids.size() > 1 && ids[0] == ids[1] && tokenizer.is_special(ids[0]) ? tokenizer.encode(text, false) : ids;
}

std::vector<std::int32_t> encode_marked(const Tokenizer& tokenizer, std::string_view text, bool add_special_tokens) {
  std::vector<std::int32_t> tokens;
  for (const auto piece : std::views::split(text, seam)) {
    std::ranges::copy(tokenizer.encode({piece.begin(), piece.end()}, false), std::back_inserter(tokens));
  }
  if (!add_special_tokens) return tokens;
  // The special tokens stand around any text in the same way.
  const std::vector<std::int32_t> inner = tokenizer.encode("0", false);
  std::vector<std::int32_t> whole = tokenizer.encode("0", true);
  const auto place = std::ranges::search(whole, inner);
  whole.insert(whole.erase(place.begin(), place.end()), tokens.begin(), tokens.end());
  return whole;
}

}  // namespace troupe
