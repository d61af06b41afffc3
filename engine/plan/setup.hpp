#pragma once

#include <algorithm>
#include <chrono>
#include <map>
#include <memory>
#include <string>

#include <troupe/engine/config/own_parts.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/trajectory/position.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// The lengths of a run's prompts, in tokens, and how many are held out.
struct PromptSizes {
  std::int64_t longest = 0, mean = 0, held_out_count = 0, longest_held_out = 0;
  /// These are the tokens that the prompts begin with in common, and under `sft` those of a row that are trained.
  std::int64_t shared = 0, mean_trained = 0;
  /// It counts the rows of the training data, whether they fit or not.
  std::int64_t rows = 0;

  std::int64_t longest_of_all() const { return std::max(longest, longest_held_out); }

  TROUPE_WIRE(longest, mean, held_out_count, longest_held_out, shared, mean_trained, rows)
};

/// What the workers need to know of a run. They read no file.
struct Setup {
  RunConfig config;
  /// On a resume, it is the checkpoint's model.
  Model model;
  CheckpointState start;
  Position end;
  PromptSizes prompts;
  /// A sampler hosts so many episodes at once. It is 0 in a run with neither tools nor an agent.
  std::int64_t max_episodes = 0;
  /// This is the type in which checkpoints keep the model that the run began with, as safetensors spells it.
  std::string base_dtype = "F32";
  /// These do not travel: a worker has the loss from its own program.
  OwnParts own;
  /// The job only scores the held-out prompts, in one process.
  bool evaluates = false;
  /// The critic is null unless the run has one.
  std::shared_ptr<const Model> critic;
  /// These are the models of the stages, by role. A worker's process gets only its own.
  std::map<std::string, Model> stage_models;
  /// This is the day that the run began, which is the one that chat templates see.
  std::chrono::year_month_day date{};
};

/// A Setup on its way to another process.
struct SetupText {
  struct StageText {
    std::string role;
    ModelText model;

    TROUPE_WIRE(role, model)
  };

  std::string config;
  ModelText model;
  CheckpointState start;
  Position end;
  PromptSizes prompts;
  std::int64_t max_episodes = 0;
  bool has_own_loss = false;
  std::string base_dtype;
  Composition composition;
  /// Its config is empty unless the run has one. It has no files, since the policy's tokenizer serves.
  ModelText critic;
  std::vector<StageText> stage_models;
  /// It counts the days since 1970.
  std::int64_t date = 0;

  TROUPE_WIRE(config, model, start, end, prompts, max_episodes, has_own_loss, base_dtype, composition, critic,
              stage_models, date)
};

SetupText text_of(const Setup& setup);
Setup setup_from(const SetupText& text, LossFunction own_loss = {});

}  // namespace troupe
