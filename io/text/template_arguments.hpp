#pragma once

#include <string_view>

#include <troupe/io/formats/json.hpp>

namespace troupe {

bool is_tool_list(const Json& tools);

/// Throws InputError, naming `where`, unless `arguments` can be a chat template's arguments.
void check_template_arguments(const Json& arguments, std::string_view where);

}  // namespace troupe
