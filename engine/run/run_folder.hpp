#pragma once

#include <optional>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/run/checkpoint.hpp>

namespace troupe {

/// The checkpoint that this run goes on from, if any. Changes nothing. Throws InputError if run.dir holds something
/// else, a run that is going on, or, unless `allow_changes`, a run with other settings or rows.
std::optional<Checkpoint> find_resume(const RunConfig& config, std::uint64_t data_checksum, bool allow_changes);

/// Makes run.dir ready for a run that starts from `resume`: writes config.json, and takes out of the logs what came
/// after. Returns the lock that keeps other runs out.
File claim_run_folder(const RunConfig& config, const std::optional<Checkpoint>& resume);

}  // namespace troupe
