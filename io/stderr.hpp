#pragma once

#include <string_view>

namespace troupe {

/// Writes to stderr, from any thread. If nobody reads that, the first call waits for a second and later ones not at
/// all: their text is kept for a reader that comes back, up to 1 MiB, past which the oldest goes.
void write_stderr(std::string_view text);

/// Gives a reader that is behind 30 s to take what is kept.
void drain_stderr();

}  // namespace troupe
