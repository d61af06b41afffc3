#pragma once

#include <string>
#include <vector>

#include <c10/core/ScalarType.h>

#include <troupe/kernels/gpu/driver.hpp>
#include <troupe/kernels/gpu/verdicts.hpp>

/// These functions manage the GPUs of this process. Those that take a device do nothing for the CPU.
///
/// Each computing thread has a stream of its own, and calls synchronize() before another thread uses its tensors.
namespace troupe::gpu {

const Inventory& inventory();
c10::Device device_at(std::size_t index);
const DeviceInfo& info(c10::Device device);

/// Checks the kernels on this GPU, unless that has been done, and puts those that pass to use. Returns a warning for
/// each of the others. Throws InputError if nothing runs there.
std::vector<std::string> open(c10::Device device);

/// Whether the device is open and that kernel has passed. If not, its twin has to run.
bool runs(Op op, c10::Device device);

/// Returns why the Hopper kernel cannot take hidden states of this width and type, or an empty string if it can.
std::string why_no_tiles(std::int64_t width, c10::ScalarType type, c10::Device device);

/// Makes the device this thread's, with a new stream, for good.
void bind_thread(c10::Device device, Priority priority = Priority::usual);
c10::Stream current_stream(c10::Device device);
/// Waits for the work that this thread has given the device.
void synchronize(c10::Device device);

/// Gives the blocks that no tensor uses back to the device, unless a collective is open in this process. Freeing would
/// wait for that, and it may be waiting for the caller.
void release_cached(c10::Device device);
/// Returns the handle that a collective holds while it is open.
std::shared_ptr<void> open_collective();

}  // namespace troupe::gpu
