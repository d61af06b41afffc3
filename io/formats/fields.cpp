#include <charconv>
#include <vector>

#include <fmt/ranges.h>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/as_written.hpp>
#include <troupe/io/formats/fields.hpp>
#include <troupe/io/formats/spelling.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {

Json* Fields::member(Json& parent, std::string_view name) const {
  if (parent.is_array()) {
    std::size_t index = parent.size();
    const auto end = std::from_chars(std::to_address(name.begin()), std::to_address(name.end()), index).ptr;
    return end == std::to_address(name.end()) && index < parent.size() ? &parent[index] : nullptr;
  }
  if (!parent.is_object()) return nullptr;
  auto& members = parent.get_ref<Json::object_t&>();
  for (auto& [key, value] : members) {
    if (key == name) return &value;
  }
  const auto is_alike = [&](const auto& member) { return same_name(member.first, name); };
  const auto alike = std::ranges::find_if(members, is_alike);
  if (alike == members.end()) return nullptr;
  if (const auto other = std::find_if(alike + 1, members.end(), is_alike); other != members.end()) {
    throw InputError("{}: both {} and {} could be the field {}. Name one as it is spelled", where_,
                     to_text(alike->first), to_text(other->first), to_text(name));
  }
  Json value = alike->second;
  return &(parent[std::string(name)] = std::move(value));
}

Json* Fields::find(Json& parent, std::string_view path) {
  // A flattened table has the dots in its names.
  if (Json* whole = member(parent, path)) return whole;
  const std::size_t dot = path.find('.');
  Json* inner = dot == std::string_view::npos ? nullptr : member(parent, path.substr(0, dot));
  if (inner == nullptr) return nullptr;
  unfold(*inner);
  return find(*inner, path.substr(dot + 1));
}

Json& Fields::require(std::string_view path, std::string_view mend) {
  if (Json* found = find(path); found != nullptr && !found->is_null()) return *found;
  std::vector<std::string> present;
  for (const auto& [key, value] : object_.items()) {
    if (!same_name(key, path) && present.size() < 50) present.push_back(to_text(key.substr(0, 100)));
  }
  throw InputError("{}: the field \"{}\" is missing or null (the row has: {}). {}", where_, path,
                   fmt::join(present, ", "), mend);
}

bool Fields::unfold(Json& value) const {
  if (!value.is_string()) return false;
  const std::string_view text = trim(value.get_ref<const std::string&>());
  if (!text.starts_with('{') && !text.starts_with('[')) return false;
  try {
    value = parse_as_written(text, where_);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace troupe
