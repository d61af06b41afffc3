#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include <ATen/core/Tensor.h>

#include <troupe/kernels/gpu/driver.hpp>

/// GPUs made of host memory, as LibTorch's PrivateUse1 device, on which the whole GPU path runs. They are as strict as
/// is useful:
///
/// - The host cannot read a tensor's address, and no op takes tensors of two devices.
/// - New memory is NaN, and a write just outside it ends the process.
/// - An asynchronous copy or a collective runs only when something waits for it.
/// - A graph keeps the addresses that it was recorded with, and recording refuses whatever waits.
///
/// They show nothing of CUDA itself: not TMA and WGMMA, cuBLAS, the kernels of flash attention and FlashInfer, NCCL, or
/// speed.
namespace troupe::simulator {

inline constexpr int max_devices = 4;
inline constexpr c10::DeviceType device_type = c10::DeviceType::PrivateUse1;

/// Whether the variable TROUPE_SIMULATOR has this word. driver.cpp lists them.
bool is_set(std::string_view word);

/// Makes the device known to LibTorch.
void install();
c10::Allocator& allocator();
gpu::DeviceMemory memory(c10::Device device);
void reset_peak(c10::Device device);

/// The host's address for a device's. Any other word stays as it is.
std::uint64_t to_host(std::uint64_t word);
/// A CPU tensor over the same memory.
at::Tensor host_view(const at::Tensor& tensor);

std::shared_ptr<void> pin(std::span<std::byte> pages);
bool is_pinned(const void* address);

c10::Stream new_stream(c10::Device device);
/// Adds work to a stream, which returns whether it has finished. It is called again until then.
void enqueue(c10::Stream stream, std::function<bool()> work);
/// Runs what is on this thread's stream, as the next op there needs.
void catch_up(c10::Device device);

/// The host waits for the device. Throws within a recording.
void note_wait(std::string_view what);
/// How often this thread has.
std::int64_t waits();

using Recording = std::vector<std::function<void()>>;
/// What this thread is recording, or null.
Recording*& recording();
/// Runs an op now, and again in each replay of what is being recorded.
void perform(c10::Device device, const std::function<void()>& op);

/// These count what this process has done so far.
struct Counts {
  std::atomic<std::int64_t> captures, replays, hopper_launches, flash_calls, collectives;
  /// It counts the tokens of keys that FlashInfer was asked to read, for each KV head.
  std::atomic<std::int64_t> flashinfer_tokens;
  /// A test sets this, to make the capture with this number run out of memory.
  std::atomic<std::int64_t> captures_until_full;
};
Counts& counts();

}  // namespace troupe::simulator
