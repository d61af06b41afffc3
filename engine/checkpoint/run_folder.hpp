#pragma once

#include <troupe/engine/checkpoint/checkpoint.hpp>

namespace troupe {

struct RunConfig;

/// Returns what this run resumes from, and changes nothing. Throws InputError if run.dir holds something else, a run
/// that is going on, or, unless `allow_changes`, a run with other settings, rows or model files.
Resume find_resume(const RunConfig& config, std::uint64_t data_checksum, const Checksums& code, bool allow_changes);

/// Takes the lock that keeps other runs out of the folder. Throws InputError if another run has it.
File lock_run_folder(const fs::path& folder);

/// Where the config leaves algorithm.decoupled open, gives it the value that the run in run.dir has trained with.
void keep_stored_objective(RunConfig& config);

/// Makes run.dir ready for a run that starts from `resume`: writes config.json, and rewinds. Returns the lock that
/// keeps other runs out.
File claim_run_folder(const RunConfig& config, const Resume& resume);

/// Takes out of the logs what came after `resume`, and gives its damaged checkpoints another name.
void rewind_run_folder(const fs::path& folder, const Resume& resume);

}  // namespace troupe
