#pragma once

#include <string>

#include <c10/core/Device.h>

#include <troupe/kernels/attention/gpu/ragged.hpp>

namespace troupe::cuda {

std::string cudnn_version();

/// Runs on the current stream of `device`, which must be the current one. A thread's first call with new sizes compiles
/// a graph.
void attend_with_cudnn(c10::Device device, const gpu::RaggedAttention& call);

}  // namespace troupe::cuda
