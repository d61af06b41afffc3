#pragma once

#include <optional>

#include <troupe/engine/checkpoint/held_out_score.hpp>
#include <troupe/io/files.hpp>
#include <troupe/io/formats/json.hpp>

/// This file declares the figures in validation.jsonl.
namespace troupe {

/// Returns one pass's mean reward and pass@k, for all prompts and for each data source.
Json held_out_figures(std::span<const Group> groups, const RunConfig::Validation& settings);

/// Returns the name of the figure that a line of validation.jsonl is judged by: `reward_mean`, `loss` or `teacher_kl`.
std::string main_figure(const Json& line);

/// Returns the lines of validation.jsonl, oldest first.
std::vector<Json> read_validations(const fs::path& run_folder);

/// Returns the best of the checkpoints that were scored on the prompts of `checksum`, by default those of the last
/// pass.
BestVersion best_checkpoint(const fs::path& run_folder, std::optional<std::uint64_t> checksum = {});

/// Returns the best checkpoint under each way of scoring that the run has used, other than `except`. Their scores
/// cannot be compared, so none replaces another.
std::vector<std::int64_t> best_steps(const fs::path& run_folder, std::optional<std::uint64_t> except = {});

}  // namespace troupe
