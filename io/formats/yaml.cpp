#include <charconv>
#include <cmath>

#include <yaml-cpp/yaml.h>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/yaml.hpp>
#include <troupe/io/limits.hpp>

namespace troupe {
namespace {

/// An alias repeats a whole subtree, so a short text can stand for any number of values.
constexpr std::size_t max_values = 20'000, max_bytes = std::size_t{16} << 20;

class Converter {
 public:
  explicit Converter(std::string_view source) : source_(source) {}

  Json convert(const YAML::Node& node, std::size_t depth) {
    if (++values_ > max_values || depth > max_json_depth || bytes_ > max_bytes) {
      throw InputError("{} has over {} values, {} levels or {} MiB, with its aliases", source_, max_values,
                       max_json_depth, max_bytes >> 20);
    }
    if (node.IsScalar()) {
      bytes_ += node.Scalar().size();
      return node.Tag() == "?" ? typed_scalar(node.Scalar()) : Json(node.Scalar());
    }
    if (node.IsMap()) return convert_map(node, depth);
    if (!node.IsSequence()) return nullptr;
    Json list = Json::array();
    for (const YAML::Node& item : node) list.push_back(convert(item, depth + 1));
    return list;
  }

 private:
  Json convert_map(const YAML::Node& node, std::size_t depth) {
    Json object = Json::object(), merged = Json::array();
    for (const auto& member : node) {
      const auto key = member.first.as<std::string>();
      bytes_ += key.size();
      if (object.contains(key))
        throw InputError("{}, line {}: the key {} is there twice", source_, member.first.Mark().line + 1, to_text(key));
      Json value = convert(member.second, depth + 1);
      if (key == "<<") {
        merged = value.is_array() ? std::move(value) : Json::array({std::move(value)});
      } else {
        object[key] = std::move(value);
      }
    }
    for (const Json& defaults : merged) {
      for (const auto& [key, value] : defaults.items()) object.emplace(key, Json(value));
    }
    return object;
  }

  std::string_view source_;
  std::size_t values_ = 0, bytes_ = 0;
};

template <class Number>
bool parse_whole(const std::string& text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

Json parse_yaml(std::string_view text, std::string_view source) {
  try {
    return Converter(source).convert(YAML::Load(std::string(text)), 0);
  } catch (const YAML::Exception& error) {
    throw InputError("{}, line {}: this is not valid YAML: {}", source, error.mark.line + 1, error.msg);
  }
}

Json typed_scalar(std::string_view text) {
  std::string digits(text);
  if (digits == "null" || digits == "Null" || digits == "NULL" || digits == "~") return nullptr;
  // yaml-cpp alone reads a single letter as a flag.
  if (bool flag = false; text.size() > 1 && YAML::convert<bool>::decode(YAML::Node(digits), flag)) return flag;
  // Python allows 1_000, but verl writes a range as 0.5_2.0.
  std::erase(digits, '_');
  if (std::int64_t whole = 0; !text.starts_with('_') && parse_whole(digits, whole)) return whole;
  if (double number = 0; parse_whole(std::string(text), number) && std::isfinite(number)) return number;
  return text;
}

}  // namespace troupe
