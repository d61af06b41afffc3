#pragma once

#include <algorithm>
#include <string>

#include <troupe/engine/config/own_parts.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/trajectory/position.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// The lengths of a run's prompts, in tokens, and how many are held out.
struct PromptSizes {
  std::int64_t longest = 0, mean = 0, held_out_count = 0, longest_held_out = 0;

  std::int64_t longest_of_all() const { return std::max(longest, longest_held_out); }

  TROUPE_WIRE(longest, mean, held_out_count, longest_held_out)
};

/// What trainers and samplers need to know of a run. They read no file.
struct Setup {
  RunConfig config;
  /// On a resume, the checkpoint's.
  Model model;
  CheckpointState start;
  Position end;
  PromptSizes prompts;
  bool has_tools = false;
  /// The type in which checkpoints keep the model that the run began with, as safetensors spells it.
  std::string base_dtype = "F32";
  /// These do not travel: a worker has the loss from its own program.
  OwnParts own;
  /// The job only scores the held-out prompts, in one process.
  bool evaluates = false;
};

/// A Setup on its way to another process.
struct SetupText {
  std::string config;
  ModelText model;
  CheckpointState start;
  Position end;
  PromptSizes prompts;
  bool has_tools = false, has_own_loss = false;
  std::string base_dtype;

  TROUPE_WIRE(config, model, start, end, prompts, has_tools, has_own_loss, base_dtype)
};

SetupText text_of(const Setup& setup);
Setup setup_from(const SetupText& text, LossFunction own_loss = {});

}  // namespace troupe
