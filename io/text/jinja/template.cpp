#include <limits>

#include <troupe/io/text/jinja/evaluator.hpp>
#include <troupe/io/text/jinja/parser.hpp>
#include <troupe/io/text/jinja/template.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe::jinja {
namespace {

Value from_json(const Json& json, int& depth) {
  const Nested nested(depth, max_value_depth);
  if (json.is_object()) {
    Entries entries;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(to_valid_utf8(key), from_json(value, depth));
    }
    return Value::dict(std::move(entries));
  }
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(from_json(item, depth));
    return Value::list(std::move(items));
  }
  if (json.is_string()) return to_valid_utf8(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (!json.is_number()) return {};
  constexpr std::uint64_t highest = std::numeric_limits<std::int64_t>::max();
  const bool too_large = json.is_number_unsigned() && json.get<std::uint64_t>() > highest;
  return json.is_number_float() || too_large ? Value(json.get<double>()) : Value(json.get<std::int64_t>());
}

}  // namespace

Template::Template(std::string_view text, std::string source)
    : source_(std::move(source)), body_(std::make_shared<Block>(parse(text, source_))) {}

std::string Template::render(const Json& variables, const std::tm& now) const {
  ensure(variables.is_object(), "a template's variables are an object");
  reset_budget();
  try {
    int depth = 0;
    return evaluate(*body_, from_json(variables, depth).entries(), now, source_);
  } catch (const Fault& fault) {
    throw InputError("{} cannot take its input: {}. Shorten the messages", source_, fault.what());
  }
}

}  // namespace troupe::jinja
