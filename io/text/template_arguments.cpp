#include <algorithm>

#include <troupe/io/error.hpp>
#include <troupe/io/text/template_arguments.hpp>

namespace troupe {

bool is_tool_list(const Json& tools) {
  return tools.is_array() && std::ranges::all_of(tools, [](const Json& tool) { return tool.is_object(); });
}

void check_template_arguments(const Json& arguments, std::string_view where) {
  if (!arguments.is_object()) throw InputError(R"({} must be an object, such as {{"enable_thinking": false}})", where);
  for (const auto& [name, value] : arguments.get_ref<const Json::object_t&>()) {
    if (name == "messages" || name == "add_generation_prompt") {
      throw InputError("{}: Troupe sets \"{}\" itself. Remove it", where, name);
    }
    if (name == "tools" && !value.is_null() && !is_tool_list(value)) {
      throw InputError(R"({}: "tools" must be a list of objects, each the schema of a tool)", where);
    }
    if (value == "false" || value == "False") {
      throw InputError("{}: {} is the text {}, which a template takes for true. Write false, without quotes", where,
                       to_text(name), to_text(value));
    }
    if (name == "continue_final_message" && !value.is_boolean()) {
      throw InputError(R"({}: "continue_final_message" must be true or false)", where);
    }
  }
}

}  // namespace troupe
