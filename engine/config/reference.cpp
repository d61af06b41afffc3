#include <fmt/format.h>

#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/reference.hpp>

namespace troupe {
namespace {

Json schema_of(const Key& key) {
  Json schema{{"description", key.help}, {"default", key.fallback}};
  const auto type = [&](const char* name) { schema["type"] = Json::array({name, "null"}); };
  if (std::holds_alternative<bool*>(key.field)) {
    type("boolean");
  } else if (std::holds_alternative<std::optional<bool>*>(key.field)) {
    schema["enum"] = Json::array({"auto", true, false, nullptr});
  } else if (std::holds_alternative<std::vector<std::string>*>(key.field)) {
    type("array");
    if (key.rule.or_one) schema["type"].push_back("string");
    schema["items"] = {{"type", "string"}, {"minLength", 1}};
    if (!key.rule.choices.empty()) schema["items"]["enum"] = key.rule.choices;
  } else if (std::holds_alternative<std::vector<std::int64_t>*>(key.field)) {
    type("array");
    schema["items"] = {{"type", "integer"}, {"minimum", key.rule.min}, {"maximum", key.rule.max}};
  } else if (std::holds_alternative<JsonSetting*>(key.field)) {
    type(key.rule.list ? "array" : "object");
  } else if (!key.rule.choices.empty()) {
    schema["enum"] = key.rule.choices;
    schema["enum"].push_back(nullptr);
  } else if (std::holds_alternative<std::string*>(key.field)) {
    type("string");
  } else {
    type(key.is_fraction() ? "number" : "integer");
    schema[key.rule.above_min ? "exclusiveMinimum" : "minimum"] = key.rule.min;
    schema["maximum"] = key.rule.max;
    if (key.rule.or_auto) {
      schema["type"].push_back("string");
      schema["pattern"] = "^auto$";
    }
  }
  return schema;
}

}  // namespace

std::string key_table() {
  RunConfig config;
  std::string table = "| key | default | meaning | accepts | a resume may change it |\n|---|---|---|---|---|\n";
  for (const Key& key : keys_of(config)) {
    table += fmt::format("| `{}` | {} | {} | {} | {} |\n", key.name,
                         key.fallback.is_null() ? "unset" : fmt::format("`{}`", to_text(key.fallback)), key.help,
                         key.accepts(), key.resume == Key::Resume::may_change ? "yes" : "no");
  }
  return table;
}

std::string run_file_schema() {
  RunConfig config;
  Json sections{{"$schema", {{"type", "string"}}}, {"format_version", {{"const", config_format_version}}}};
  for (const Key& key : keys_of(config)) {
    Json& section = sections[key.section()];
    section["type"] = "object";
    section["additionalProperties"] = false;
    section["properties"][key.leaf()] = schema_of(key);
  }
  const Json schema{{"$schema", "https://json-schema.org/draft/2020-12/schema"},
                    {"title", "Troupe run file"},
                    {"type", "object"},
                    {"additionalProperties", false},
                    {"properties", sections}};
  return to_text(schema, 1) + '\n';
}

}  // namespace troupe
