#pragma once

#include <string>

#include <troupe/engine/checkpoint/start.hpp>
#include <troupe/engine/gateway/agent.hpp>
#include <troupe/engine/plan/setup.hpp>
#include <troupe/engine/sources/picks.hpp>
#include <troupe/engine/sources/prompts.hpp>
#include <troupe/engine/tools/dialogue.hpp>
#include <troupe/engine/tools/tools.hpp>

namespace troupe {

/// A run with all its input read and checked. Only process 0 has it.
struct Plan : Setup {
  StartTensors initial_tensors;
  Dataset train, held_out;
  Reward reward;
  Tools tools;
  std::optional<Agent> agent;
  /// It is set in a run with tools or an agent.
  std::optional<Dialogue> dialogue;
  /// Nothing but the agent scores an episode.
  bool needs_agents_score = false;
  std::int64_t prompt_limit = 0;
  /// These are the checksums of the training rows, and of the held-out rows with how they are sampled and scored.
  std::uint64_t data_checksum = 0, held_out_checksum = 0;
  Resume resume;
  /// The model's checksums are empty until a checkpoint has them.
  Checksums model_checksums;
  /// These are the checksums of the rewards' and the tools' files, and of the stages' models.
  Checksums code_checksums;
  /// This is the commit of a model from the hub that the run began with.
  std::string model_commit;
  /// Whether the user has set a clip. The completed config always has one.
  bool sets_clip = false;
  /// It is false under `sft`, and under `distill` if nothing scores the samples.
  bool has_reward = true;
  /// It is set if the job has a source of its own.
  std::optional<PickReader> picks;
  /// These came up as the rows and the models were read.
  std::vector<std::string> warnings;
};

struct PlanOptions {
  /// It replaces the reward that the config names.
  RewardFunction reward;
  bool allow_changes = false;
  /// These tools come in addition to those that the config names.
  std::vector<OwnTool> tools;
};

/// Downloads the data and the model if need be, the model after the checks that do not need it. Leaves the run folder
/// alone. Throws InputError.
Plan make_plan(RunConfig config, const PlanOptions& options = {});

/// Rewinds the run folder to its last checkpoint, for a run that holds the folder and goes on from there. Throws
/// InputError.
void rewind(Plan& plan);

/// Returns the config for a Scorer, which tells rewards of trainer.steps even where the run counts epochs.
RunConfig reward_config(const Plan& plan);

/// Returns a few lines on the model, the data and the schedule.
std::string describe_plan(const Plan& plan);

/// Draws the roles in the order in which a group passes them, and says where each runs and what its loss costs.
std::string describe_topology(const RunConfig& config, bool supervised);

/// Returns a warning for each way in which this host suits the settings badly.
std::vector<std::string> host_warnings(const RunConfig& config);

}  // namespace troupe
