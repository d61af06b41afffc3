#pragma once

#include <ATen/core/Tensor.h>

#include <troupe/models/spec.hpp>

namespace troupe {

struct RopeAngles {
  at::Tensor cos, sin;  // [positions, head_dim / 2]
};

RopeAngles rope_angles(const RopeSpec& rope, std::int64_t head_dim, const at::Tensor& positions);

}  // namespace troupe
