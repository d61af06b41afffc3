#pragma once

#include <c10/core/Device.h>

#include <troupe/io/net/collectives.hpp>

namespace troupe::gpu {

/// Joins a group for memory on `device`, through NCCL. An operation starts after the work that is on the calling
/// thread's stream. Returns once all ranks have come, and throws InputError if two of them have one GPU.
std::unique_ptr<Collectives> join_group(GroupOptions options, c10::Device device);

}  // namespace troupe::gpu
