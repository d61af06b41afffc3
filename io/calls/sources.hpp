#pragma once

#include <map>
#include <string>
#include <vector>

namespace troupe {

/// The text of some of the user's files of code, by their paths.
using Sources = std::map<std::string, std::string>;

/// Returns the program of a command and its first argument, where those are small files such as scripts.
Sources sources_of_command(const std::vector<std::string>& command);

/// Says which file no longer has its text, and what to do. Returns an empty string if no file has changed.
std::string first_change(const Sources& sources);

}  // namespace troupe
