#pragma once

#include <ATen/core/Tensor.h>

#include <troupe/models/spec.hpp>

namespace troupe {

struct RopeAngles {
  at::Tensor cos, sin;  // [positions, dimensions / 2]
};

/// Returns [dimensions / 2] for each of the model's RoPEs.
std::vector<at::Tensor> rope_frequencies(const ModelSpec& spec, at::Device device);

/// Both tensors are on one device.
RopeAngles rope_angles(const RopeSpec& rope, const at::Tensor& frequencies, const at::Tensor& positions);

}  // namespace troupe
