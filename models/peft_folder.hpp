#pragma once

#include <string>
#include <utility>

#include <troupe/models/model_folder.hpp>

/// These functions read a folder with a LoRA adapter, as PEFT or Troupe saves it. All of them throw InputError.
namespace troupe {

bool has_adapter(const fs::path& folder);

/// Returns the folder or the name on the hub that adapter_config.json gives as its base model, and any revision of it.
std::pair<std::string, std::string> base_model_of(const fs::path& folder);

/// Returns the weights of `base` in float32, with the folder's adapter added. Refuses by name what plain LoRA does not
/// have.
TensorSources merge_adapter(const Model& base, const fs::path& folder);

}  // namespace troupe
