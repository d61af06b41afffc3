#pragma once

#include <string>
#include <vector>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {

/// Checks each key by itself. Throws InputError.
void check_keys(RunConfig& config);

/// Checks every key and how they go together, fills in the defaults that depend on others, and makes relative paths
/// start at the current folder. Throws InputError.
RunConfig completed(RunConfig config);

/// Returns the value of `key` as an absolute path, where a relative one starts at `base`. Throws InputError.
std::string path_setting(const std::string& text, const fs::path& base, std::string_view key, std::string_view where);

/// Returns a run file with every key, to be stored in the run folder.
Json to_run_file(RunConfig config);

/// Reads a config from what to_run_file() has returned. Paths are taken as they are.
RunConfig from_run_file(const Json& file);

/// Returns "key: old -> new" for each difference that a resume must not have.
std::vector<std::string> breaking_changes(RunConfig before, RunConfig now);

/// Whether the run calls the user's own reward, tools or roles, whose settings and errors may hold a key.
bool runs_own_code(const RunConfig& config);
/// Whether what this role says when it fails comes from the user's own code, or from a program's own role.
bool has_private_errors(const RunConfig& config, std::string_view role);

/// Writes to_run_file(). If the run has own code, only this user may read it.
void write_run_file(const fs::path& path, const RunConfig& config);

}  // namespace troupe
