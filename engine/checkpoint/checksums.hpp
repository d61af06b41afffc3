#pragma once

#include <map>
#include <string>

#include <troupe/io/files.hpp>

namespace troupe {

/// The XXH3 of some files in hex, by their paths within one folder.
using Checksums = std::map<std::string, std::string>;

inline constexpr const char* checksums_name = "checksums.json";
/// Among the checksums of a run's code, this entry lists a program's sources and stages by name.
inline constexpr const char* own_roles_entry = "own sources and stages";
inline constexpr int checkpoint_format_version = 1;

/// Returns the file's checksum in hex. Throws InputError.
std::string hex_checksum(const fs::path& file);

/// Writes the checksums of all files under `folder` into it. Those that are `known` are not read.
void seal_folder(const fs::path& folder, const Checksums& known = {});

/// Returns the checksums that seal_folder() wrote. Throws InputError.
Checksums read_seal(const fs::path& folder);

/// Reads all files of a sealed folder, and says what is wrong with the first that has changed, if any has. Throws
/// InputError if a later Troupe has sealed it, or a file is there but may not be opened.
std::string find_damage(const fs::path& folder);

/// Returns the checksums of the files that a model is read from. There are none unless `folder` is a folder, and stays
/// readable meanwhile.
Checksums checksums_of_model(const fs::path& folder);

}  // namespace troupe
