#pragma once

#include <cstddef>
#include <string>

#include <troupe/io/files.hpp>

/// These functions read input that may be huge, or have no end, such as a pipe or a link to a device.
namespace troupe {

/// Appends the next piece of `file` to `text`. Returns false at the end of the file.
bool read_more(File& file, std::string& text);

/// Returns the whole file. Throws InputError if it has over `max_bytes`, without reading the rest.
std::string read_bounded(const fs::path& path, std::size_t max_bytes);

}  // namespace troupe
