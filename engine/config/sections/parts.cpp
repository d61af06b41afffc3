#include <algorithm>

#include <troupe/engine/config/sections/parts.hpp>

namespace troupe {

Json objects_of(const JsonSetting& parts, std::string_view key, const Require& require) {
  constexpr std::size_t max_parts = 64;
  if (parts.text.empty()) return Json::array();
  Json objects = parse_json(parts.text, key);
  require(!objects.empty() && objects.size() <= max_parts,
          fmt::format("{} must have from 1 to {} {}s", key, max_parts, key.substr(0, key.find('.'))));
  return objects;
}

std::vector<std::string> set_part(const std::vector<Key>& keys, const Json& object, std::string_view at,
                                  const Require& require) {
  require(object.is_object(), fmt::format("{} must be an object of keys, in {{ }}", at));
  std::vector<std::string> given;
  for (const auto& [name, value] : object.items()) {
    const auto key = std::ranges::find(keys, name, &Key::leaf);
    require(key != keys.end() && name != "parts",
            fmt::format("{} has the unknown key {}. docs/run-file.md lists those of its section", at, to_text(name)));
    require(key->set(value),
            fmt::format("{}.{} is {}, but must be {}", at, name, to_text(value).substr(0, 200), key->accepts()));
    if (!value.is_null()) given.push_back(name);
  }
  return given;
}

std::vector<std::string> given_keys(const std::vector<Key>& keys) {
  std::vector<std::string> given;
  for (const Key& key : keys) {
    if (key.get() != key.fallback) given.push_back(key.leaf());
  }
  return given;
}

}  // namespace troupe
