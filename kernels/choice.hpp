#pragma once

#include <c10/core/TensorOptions.h>

#include <troupe/kernels/gpu/device.hpp>

namespace troupe {

/// Each op has a folder with up to three implementations. The tuned ones take float32 or bfloat16, and sum in float32
/// either way.
enum class Implementation : std::uint8_t {
  /// This is the op's twin, written in ordinary ATen calls. It defines the result, is the oracle of the tests, and runs
  /// wherever no tuned kernel does.
  plain,
  /// These are Highway loops, compiled for AVX-512, AVX2 and SSE2. The best that the processor has is chosen at run
  /// time.
  cpu,
  /// This is a kernel that has passed its check on that GPU. It does not wait for the device, unless its header says
  /// so.
  gpu,
};

/// Whether each tuned kernel takes the sizes at hand.
struct Fits {
  bool cpu = true, gpu = true;
};

/// Returns the fastest implementation of `op` for tensors of this type and device.
inline Implementation choose(gpu::Op op, const c10::TensorOptions& options, Fits fits = {}) {
  if (options.dtype() != c10::kFloat && options.dtype() != c10::kBFloat16) return Implementation::plain;
  if (options.device().is_cpu()) return fits.cpu ? Implementation::cpu : Implementation::plain;
  return fits.gpu && gpu::runs(op, options.device()) ? Implementation::gpu : Implementation::plain;
}

}  // namespace troupe
