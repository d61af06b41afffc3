#include <algorithm>
#include <cstdlib>
#include <map>

#include <troupe/io/error.hpp>
#include <troupe/io/text/special_tokens.hpp>

namespace troupe {
namespace {

// Each rendering of a chat template copies the named tokens, with a search for each.
constexpr std::size_t max_named_tokens = 1024;

/// A token is written as its text, or as an object with that and its flags.
Json content_of(const Json& token) { return token.contains("content") ? token["content"] : token; }

/// Reads tokenizer_config.json. The older special_tokens_map.json wins over it, unless the config is in the newer
/// format.
Json read_settings(const ModelFiles& files) {
  const Json config = files.object("tokenizer_config.json");
  const Json older = files.object("special_tokens_map.json");
  const bool config_wins = config.contains("added_tokens_decoder");
  Json settings = Json::object();
  std::size_t named = 0;
  for (const Json* file : {config_wins ? &older : &config, config_wins ? &config : &older}) {
    for (const auto& [key, value] : file->get_ref<const Json::object_t&>()) {
      const bool is_named = key.ends_with("_token") && content_of(value).is_string();
      if (is_named && ++named > 2 * max_named_tokens) {
        throw InputError("{} names over {} special tokens. Check its files", files.folder().string(), max_named_tokens);
      }
      if (is_named || key == "added_tokens_decoder" || key.ends_with("_special_tokens")) settings[key] = value;
    }
  }
  return settings;
}

}  // namespace

Json named_tokens(const ModelFiles& files) {
  const Json settings = read_settings(files);
  Json tokens = Json::object();
  for (const auto& [key, value] : settings.get_ref<const Json::object_t&>()) {
    if (key.ends_with("_token")) tokens[key] = content_of(value);
  }
  if (tokens.size() > max_named_tokens) {
    throw InputError("{} names over {} special tokens. Check its files", files.folder().string(), max_named_tokens);
  }
  return tokens;
}

std::string declared_tokens(const ModelFiles& files) {
  const Json settings = read_settings(files);
  if (settings.value("split_special_tokens", Json()) == true) {
    throw InputError("{}: tokenizer_config.json sets split_special_tokens, and Troupe always matches them. Remove it",
                     files.folder().string());
  }
  // The ids only give the order. A new token gets the next free one.
  std::multimap<std::int64_t, Json> by_id;
  if (const Json listed = settings.value("added_tokens_decoder", Json()); listed.is_object()) {
    for (const auto& [id, token] : listed.items()) by_id.emplace(std::strtoll(id.c_str(), nullptr, 10), token);
  } else {
    const Json oldest = files.object("added_tokens.json");
    for (const auto& [content, id] : oldest.items()) {
      if (id.is_number_integer()) by_id.emplace(id, Json{{"content", content}, {"if_new", true}});
    }
  }
  Json tokens = Json::array();
  for (auto& [id, token] : by_id) tokens.push_back(std::move(token));

  const auto add_special = [&](const Json& token) {
    if (!content_of(token).is_string()) return;
    Json& added = tokens.emplace_back(token.is_object() ? token : Json{{"content", token}});
    added["special"] = added["if_new"] = true;
  };
  for (const char* name :
       {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    add_special(settings.value(name, Json()));
  }
  for (const auto& [key, token] : settings.items()) {
    if (key.ends_with("_token")) add_special(token);
  }
  const Json extra = settings.value("extra_special_tokens", Json());
  for (const Json& token : extra) add_special(token);
  // As a list, extra_special_tokens is the newer name of additional_special_tokens. As an object, it names further
  // tokens.
  if (extra.empty() || extra.is_object()) {
    for (const Json& token : settings.value("additional_special_tokens", Json())) add_special(token);
  }
  return to_text(tokens);
}

}  // namespace troupe
