#pragma once

#include <string>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/schedule/position.hpp>
#include <troupe/engine/train/own_parts.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {

/// What trainers and samplers need to know of a run. They read no file.
struct Setup {
  RunConfig config;
  /// On a resume, the checkpoint's.
  Model model;
  CheckpointState start;
  Position end;
  std::int64_t kv_pages = 0;
  bool has_held_out = false, has_tools = false;
  /// These do not travel: a worker has the loss from its own program.
  OwnParts own;
};

/// `spec`, with any adapters of the config. Throws InputError.
ModelSpec as_trained(const ModelSpec& spec, const RunConfig& config);

/// A Setup on its way to another process.
struct SetupText {
  std::string config;
  ModelText model;
  CheckpointState start;
  Position end;
  std::int64_t kv_pages = 0;
  bool has_held_out = false, has_tools = false, has_own_loss = false;

  TROUPE_WIRE(config, model, start, end, kv_pages, has_held_out, has_tools, has_own_loss)
};

SetupText text_of(const Setup& setup);
Setup setup_from(const SetupText& text, LossFunction own_loss = {});

}  // namespace troupe
