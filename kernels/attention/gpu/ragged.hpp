#pragma once

#include <array>
#include <compare>
#include <cstdint>

namespace troupe::gpu {

/// One pass of cuDNN's attention over sequences that lie end to end.
struct RaggedAttention {
  /// cuDNN compiles a graph for each set of these.
  struct Sizes {
    /// These are upper bounds: of the sequences, and of all their queries and keys together.
    std::int64_t sequences, queries, keys;
    std::int64_t heads, kv_heads, head_dim;
    /// A causal sequence has as many queries as keys.
    bool is_causal, is_backward;

    auto operator<=>(const Sizes&) const = default;
  };

  enum Buffer : std::uint8_t {
    /// These are int32 [sequences]. A sequence that only pads has counts of 0.
    query_counts,
    key_counts,
    /// These are int64 [sequences + 1], and say at which element of its buffer each sequence starts.
    query_offsets,
    key_offsets,
    log_sum_offsets,
    /// This is float32 [rows, heads], and the rest are bfloat16 [rows, heads, head_dim]. All are contiguous.
    log_sum,
    q,
    k,
    v,
    output,
    /// A forward pass has none of the gradients.
    doutput,
    dq,
    dk,
    dv,
  };

  Sizes sizes;
  std::array<void*, dv + 1> buffers;
};

}  // namespace troupe::gpu
