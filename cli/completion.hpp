#pragma once

#include <string>

#include <CLI/CLI.hpp>

namespace troupe::cli {

/// Returns a script for bash, zsh or fish that completes the commands of `app`, their options, and the keys after
/// --set.
std::string completion_script(const CLI::App& app, const std::string& shell);

}  // namespace troupe::cli
