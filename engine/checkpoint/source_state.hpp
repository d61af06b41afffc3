#pragma once

#include <troupe/engine/trajectory/position.hpp>
#include <troupe/io/files.hpp>

namespace troupe {

/// Writes source.json and source.bin into a checkpoint's folder, if the source has answered at all.
void write_source_state(const fs::path& folder, const SourceState& state);

/// Reads what write_source_state() wrote. Throws InputError.
SourceState read_source_state(const fs::path& folder);

}  // namespace troupe
