#include <troupe/engine/config/device.hpp>

namespace troupe {

// It replaces the library's, which would bring in LibTorch to look for GPUs.
void choose_device(RunConfig& config) { config.model.device = "cpu"; }

}  // namespace troupe
