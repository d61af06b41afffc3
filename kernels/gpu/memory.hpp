#pragma once

#include <memory>
#include <span>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace at {
class Tensor;
}

/// Memory that tensors enter and leave a GPU through. Any thread may call these, and they use no stream of a role's.
namespace troupe::gpu {

/// Device memory that is no tensor's, such as a bucket's. The functions below know it by its address.
std::shared_ptr<std::byte> allocate(c10::Device device, std::size_t bytes);

/// A flat tensor over memory that is not its own: the host's, or from allocate().
at::Tensor borrow(std::span<const std::byte> bytes, c10::ScalarType type);

/// Host memory that the device copies from and to in the background. Unlike LibTorch's, it is not rounded up to a power
/// of two, and goes back to the system with its last view.
at::Tensor pinned_bytes(c10::Device device, std::size_t bytes);

/// Between tensors of one shape, wherever they are, and has finished when it returns. It goes on a side stream. Host
/// memory passes through two pinned buffers, so that one is filled while the other crosses the bus.
void copy(const at::Tensor& to, const at::Tensor& from);

/// Of bytes that start on a multiple of 8. It is the same on the host and in memory from allocate().
std::uint64_t checksum(std::span<const std::byte> bytes);

}  // namespace troupe::gpu
