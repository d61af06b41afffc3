#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace at {
class Tensor;
}

/// These functions move tensors to and from a GPU. Any thread may call them, and only send() and upload() use its
/// stream.
namespace troupe::gpu {

/// Allocates device memory that is no tensor's, such as a bucket's. The functions below know it by its address.
std::shared_ptr<std::byte> allocate(c10::Device device, std::size_t bytes);

/// Returns a flat tensor over memory that is not its own: the host's, or from allocate().
at::Tensor borrow(std::span<const std::byte> bytes, c10::ScalarType type);

/// Returns host memory that the device copies from and to in the background. Unlike LibTorch's, it is not rounded up to
/// a power of two, and goes back to the system with its last view.
at::Tensor pinned_bytes(c10::Device device, std::size_t bytes);

/// Copies between tensors of one shape, wherever they are, and has finished when it returns. It goes on a side stream.
/// Host memory passes through two pinned buffers, so that one is filled while the other crosses the bus.
void copy(const at::Tensor& to, const at::Tensor& from);

/// Calls `copies`. Those among them that stay on one GPU take one launch and one wait, at the end, so none may read
/// what another writes. Only a copy that is strided, or of another type than float32 and bfloat16, has a launch of its
/// own.
void copy_together(const std::function<void()>& copies);

/// Puts a copy of `bytes` into the flat tensor `to` on the calling thread's stream. Up to 2 MiB, it does not wait.
void send(const at::Tensor& to, std::span<const std::byte> bytes);
/// Returns a copy of `bytes` as a flat tensor on any device. To a GPU they go by send().
at::Tensor upload(std::span<const std::byte> bytes, c10::ScalarType type, c10::Device device);

/// Returns the checksum of each piece, which must start on a multiple of 8. It is the same on the host and in memory
/// from allocate(), where all take one launch.
std::vector<std::uint64_t> checksums(std::span<const std::span<const std::byte>> pieces);
inline std::uint64_t checksum(std::span<const std::byte> bytes) { return checksums({&bytes, 1}).front(); }

}  // namespace troupe::gpu
