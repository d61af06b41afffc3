#pragma once

#include <optional>

#include <troupe/engine/checkpoint/checkpoint.hpp>

/// These functions keep the folder base/, whose weights are one file with a hard link in each checkpoint of a run.
namespace troupe {

/// Links the weights of the newest checkpoint into `draft`, and returns their entry for its checksums. Returns nothing
/// if they are missing or damaged.
std::optional<Checksums::value_type> share_base(const fs::path& run_folder, const Checkpoint& draft);

/// Puts the files of `sound`, a folder like base/, in place of those that are damaged or missing in the run's
/// checkpoints, wherever a checkpoint's checksums show that they are the same.
void mend_bases(const fs::path& run_folder, const fs::path& sound);

/// Whether the newest checkpoint lacks a file of base/, or has a damaged one.
bool has_damaged_base(const fs::path& run_folder);

/// Writes all of base/ but its weights.
void write_base_settings(const fs::path& folder, const ModelSettings& settings, std::string_view dtype);

}  // namespace troupe
