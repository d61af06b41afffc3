#pragma once

#include <troupe/kernels/gpu/driver.hpp>

namespace troupe::simulator {

/// Connects ranks in one process. As NCCL may, it puts an operation on its stream only some time after start().
std::unique_ptr<gpu::Communicator> connect(const std::string& id, int rank, int size);

}  // namespace troupe::simulator
