#pragma once

#include <troupe/kernels/attention/gpu/ragged.hpp>

namespace troupe::simulator {

/// Does what cuDNN's ragged attention is documented to do, with the host's addresses.
void run_ragged_attention(const gpu::RaggedAttention& call);

}  // namespace troupe::simulator
