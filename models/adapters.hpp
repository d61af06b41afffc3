#pragma once

#include <string>
#include <vector>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/spec.hpp>

/// With LoRA, a frozen projection W computes as W + scale * up * down, and only those two thin matrices are trained.
namespace troupe {

inline constexpr std::string_view adapter_settings_name = "adapter_config.json";

struct AdapterSettings {
  std::int64_t rank = 0;
  double alpha = 0;
  /// These are the last words of the modules' names, such as "q_proj" or "experts". With none, every projection in the
  /// layers is a target.
  std::vector<std::string> targets;
};

/// Returns `spec` with all parameters frozen.
ModelSpec frozen(ModelSpec spec);

/// Returns `spec`, frozen, with adapters under PEFT's names. Throws InputError, which starts with `what`, for a target
/// that the model does not have.
ModelSpec with_adapters(const ModelSpec& spec, const AdapterSettings& settings, std::string_view what);

/// Returns the frozen tensors of `spec`, given in its order, with the `adapters` added to them as they are read. The
/// results are in float32.
TensorSources merged(const ModelSpec& spec, const TensorSources& base, const TensorSources& adapters);

/// Makes a folder that PEFT loads once it has an adapter_model.safetensors too.
void write_adapter_settings(const fs::path& folder, const ModelSpec& spec, const AdapterSettings& settings,
                            const std::string& base_model, const std::string& revision);

}  // namespace troupe
