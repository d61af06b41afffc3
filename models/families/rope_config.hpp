#pragma once

#include <optional>

#include <troupe/models/families/config_reader.hpp>
#include <troupe/models/spec.hpp>

namespace troupe {

/// What transformers takes where config.json says nothing.
struct RopeDefaults {
  double theta = 10000;
  /// RoPE turns this fraction of each head. If it is unset, the family has no "partial_rotary_factor".
  std::optional<double> share;
};

/// Reads the RoPE of a model that has one for all its layers.
RopeSpec read_rope(const ConfigReader& config, std::int64_t head_dim, std::int64_t context, RopeDefaults defaults);

/// Changes `rope` as an object such as "rope_scaling" says.
void read_rope_scaling(const ConfigReader& scaling, std::int64_t context, RopeSpec& rope);

}  // namespace troupe
