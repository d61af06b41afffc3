#pragma once

#include <vector>

#include <troupe/io/files.hpp>

namespace troupe {

/// Returns the files that match a path with `*`, `?` and `[a-z]` in its parts, or `**` for any folders, sorted by name.
///
/// A part that exists as it is spelled is no pattern, so a folder may have brackets in its name. Only a pattern that
/// starts with a dot matches a name that does, and `**` follows no links.
std::vector<fs::path> glob(const fs::path& pattern);

}  // namespace troupe
