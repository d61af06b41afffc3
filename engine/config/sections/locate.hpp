#pragma once

#include <string_view>

#include <troupe/io/formats/json.hpp>

/// These serve as Rule::prepare. Each makes relative paths start at `base`, and leaves a value of the wrong type to the
/// checks.
namespace troupe {

void locate_file(Json& word, const fs::path& base);
/// Locates a folder. A name on the hub stays as it is, unless there is a file or a folder of that name.
void locate_folder_or_name(Json& word, const fs::path& base);

/// Locates a program, but leaves a bare name for PATH.
void locate_program(Json& word, const fs::path& base, std::string_view where);
/// Locates the program, and each argument that names a file. An empty `base` is the current folder, where a command
/// runs anyway, so then the arguments stay.
void locate_command(Json& command, const fs::path& base, std::string_view where);

}  // namespace troupe
