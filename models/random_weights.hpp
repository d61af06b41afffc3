#pragma once

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// Returns seeded initial values of the trained parameters, made as they are read. Adapters start as PEFT's do, without
/// effect.
TensorSources random_weights(const ModelSpec& spec, std::int64_t seed);

}  // namespace troupe
