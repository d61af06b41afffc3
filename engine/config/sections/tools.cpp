#include <algorithm>

#include <fmt/format.h>

#include <troupe/engine/config/declare.hpp>
#include <troupe/engine/config/sections/locate.hpp>

namespace troupe {
namespace {

bool is_function_entry(const Json& entry) {
  if (!entry.is_object()) return entry.is_string();
  const auto& members = entry.get_ref<const Json::object_t&>();
  return entry.contains("name") && std::ranges::all_of(members, [](const auto& member) {
           const auto& [key, value] = member;
           return key == "name" ? value.is_string() : (key == "kwargs" || key == "schema") && value.is_object();
         });
}

void one_as_list(Json& value, const fs::path& /*base*/, std::string_view /*where*/) {
  if (value.is_string()) value = Json::array({value});
}

}  // namespace

std::vector<Key> keys_of(ToolsConfig& tools) {
  using namespace declare;
  const Rule text;
  return {
      {"tools.path", &tools.path, nullptr, path(), same,
       "A Python file with [tools](tools.md) that the model may call."},
      {"tools.module", &tools.module, nullptr, text, same, "A module to import, in place of `tools.path`."},
      {"tools.functions", &tools.functions, nullptr, Rule{.list = true, .prepare = one_as_list}, same,
       "Its functions and classes to offer: each a name, or an object with a `name` and any of `kwargs` and `schema`."},
      {"tools.user_method", &tools.user_method, nullptr, text, same,
       "The method of a class that answers as the user when a turn has no call. It is then no tool."},
      {"tools.interpreter", &tools.interpreter, "python3", Rule{.prepare = locate_program}, may_change,
       "The Python that runs them, 3.9 or later: a name in `PATH`, or a path."},
      {"tools.command", &tools.command, Json::array(), Rule{.or_one = true, .prepare = locate_command}, same,
       "A program that offers tools in JSON lines, and its arguments. No shell reads them."},
      {"tools.format", &tools.format, "auto", one_of({"auto", "hermes", "llama", "mistral", "qwen_xml"}), same,
       "How the model writes a call, also for an agent. `auto` goes by its chat template."},
      {"tools.max_turns", &tools.max_turns, 8, from(1, 1e6), same, "The turns of an episode that are answered."},
      {"tools.max_calls", &tools.max_calls, 8, from(1, 1024), same, "The calls of one turn. Further ones are ignored."},
      {"tools.max_output_bytes", &tools.max_output_bytes, 4096, from(1, 1e6), same, "A longer output is cut."},
      {"tools.timeout_seconds", &tools.timeout_seconds, 60.0, positive(1e6), may_change,
       "The deadline of one call, from when it is sent."},
      {"tools.reward_weight", &tools.reward_weight, 1.0, from(-1e9), same,
       "Multiplies what tools give as a reward, before that is added to the sample's."},
      {"tools.workers", &tools.workers, 8, from(1, 1024), may_change,
       "The most processes of each kind of tool, and the threads of C++ tools."},
      {"tools.concurrency", &tools.concurrency, 64, from(2, 65536), may_change,
       "Calls that one process has at once, for classes, `async def`, and programs that ask for it."},
      {"tools.retries", &tools.retries, 5, from(0, 1000), may_change, "Further tries of a call whose process is lost."},
  };
}

void complete(ToolsConfig& tools, const Require& require) {
  if (tools.functions.text.empty()) {
    return require(tools.path.empty() && tools.module.empty() && tools.user_method.empty(),
                   "tools.functions is missing. Name the functions and classes that the model may call");
  }
  require(tools.path.empty() != tools.module.empty(), "tools.functions needs tools.path or tools.module, and not both");
  const Json entries = parse_json(tools.functions.text, "tools.functions");
  require(!entries.empty(), "tools.functions is empty. Name a function, or remove the section");
  for (const Json& entry : entries) {
    require(is_function_entry(entry),
            fmt::format(R"(tools.functions has {}. Give a name, or {{"name": "...", "kwargs": {{}}, "schema": {{}}}})",
                        to_text(entry).substr(0, 200)));
  }
}

}  // namespace troupe
