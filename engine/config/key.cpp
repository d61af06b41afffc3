#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <troupe/engine/config/keys.hpp>

namespace troupe {
namespace {

using Strings = std::vector<std::string>;

bool in_range(const Json& value, const Rule& rule) {
  if (!value.is_number()) return false;
  const double number = value;
  return (rule.above_min ? number > rule.min : number >= rule.min) && number <= rule.max;
}

bool is_text(const Json& value) { return value.is_string() && !value.get_ref<const std::string&>().empty(); }

bool fits(const bool* /*field*/, const Json& value, const Rule& /*rule*/) { return value.is_boolean(); }
bool fits(const double* /*field*/, const Json& value, const Rule& rule) { return in_range(value, rule); }
bool fits(const std::int64_t* /*field*/, const Json& value, const Rule& rule) {
  return in_range(value, rule) && std::trunc(value.get<double>()) == value.get<double>();
}
bool fits(const std::string* /*field*/, const Json& value, const Rule& rule) {
  return is_text(value) && (rule.choices.empty() || std::ranges::count(rule.choices, value.get<std::string>()) > 0);
}
template <class T>
bool fits(const std::vector<T>* /*field*/, const Json& value, const Rule& rule) {
  const T* const one = nullptr;
  return value.is_array() && std::ranges::all_of(value, [&](const Json& entry) { return fits(one, entry, rule); });
}

template <class T>
bool assign(T* field, const Json& value, const Rule& rule) {
  if (rule.or_auto && value == "auto") return assign(field, nullptr, rule);
  if (!value.is_null() && !fits(field, value, rule)) return false;
  *field = value.is_null() ? T() : value.get<T>();
  return true;
}

bool assign(Strings* field, const Json& value, const Rule& rule) {
  return assign<Strings>(field, rule.or_one && value.is_string() ? Json::array({value}) : value, rule);
}

bool assign(JsonSetting* field, const Json& value, const Rule& rule) {
  if (!value.is_null() && !(rule.list ? value.is_array() : value.is_object())) return false;
  field->text = value.is_null() ? "" : to_text(value);
  return true;
}

template <class T>
bool assign(std::optional<T>* field, const Json& value, const Rule& rule) {
  if (rule.or_auto && value == "auto") return assign(field, nullptr, rule);
  T given{};
  if (!assign(&given, value, rule)) return false;
  *field = value.is_null() ? std::nullopt : std::optional(given);
  return true;
}

template <class T>
Json value_of(const T* field) {
  return *field;
}
Json value_of(const JsonSetting* field) { return field->text.empty() ? Json() : parse_json(field->text, "a setting"); }
Json value_of(const std::string* field) { return field->empty() ? Json() : Json(*field); }
template <class T>
Json value_of(const std::optional<T>* field) {
  return field->has_value() ? Json(**field) : Json();
}

}  // namespace

Json Key::get() const {
  Json value = std::visit([](const auto* member) { return value_of(member); }, field);
  if (rule.or_one && value.size() == 1) return value.front();
  if (rule.or_one && value.empty() && fallback.is_null()) return nullptr;
  const bool is_plain = std::holds_alternative<double*>(field) || std::holds_alternative<std::int64_t*>(field);
  return rule.or_auto && (value.is_null() || (is_plain && value == 0)) ? "auto" : value;
}

bool Key::set(const Json& value) const {
  return std::visit([&](auto* member) { return assign(member, value.is_null() ? fallback : value, rule); }, field);
}

std::string Key::accepts() const {
  if (std::holds_alternative<bool*>(field)) return "true or false";
  if (std::holds_alternative<std::optional<bool>*>(field)) return R"("auto", true or false)";
  if (std::holds_alternative<JsonSetting*>(field)) return rule.list ? "a list" : "an object";
  if (std::holds_alternative<Strings*>(field)) {
    if (rule.or_one) return "a string, or a list of strings";
    if (rule.choices.empty()) return "a list of strings, none empty";
    return fmt::format("a list of any of \"{}\"", fmt::join(rule.choices, "\", \""));
  }
  if (std::holds_alternative<std::vector<std::int64_t>*>(field)) {
    return fmt::format("a list of whole numbers from {} to {}", rule.min, rule.max);
  }
  if (!rule.choices.empty()) return fmt::format("\"{}\"", fmt::join(rule.choices, "\" or \""));
  if (std::holds_alternative<std::string*>(field)) return rule.text == Rule::Text::path ? "a path" : "a string";
  return fmt::format("{}{} {} {} {}to {}", rule.or_auto ? "\"auto\", or " : "",
                     is_fraction() ? "a number" : "a whole number", rule.above_min ? "above" : "from", rule.min,
                     rule.above_min ? "and up " : "", rule.max);
}

}  // namespace troupe
