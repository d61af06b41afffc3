#include "cudnn.hpp"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones.h>

#include "attention.hpp"
#include <troupe/io/error.hpp>

namespace troupe::simulator {

void run_ragged_attention(const gpu::RaggedAttention& call) {
  using enum gpu::RaggedAttention::Buffer;
  const auto& [sizes, buffers] = call;
  std::int64_t all_queries = 0, all_keys = 0;
  for (std::int64_t i = 0; i < sizes.sequences; ++i) {
    const std::int64_t queries = static_cast<const std::int32_t*>(buffers[query_counts])[i];
    const std::int64_t keys = static_cast<const std::int32_t*>(buffers[key_counts])[i];
    all_queries += queries;
    all_keys += keys;
    const auto part = [&](std::size_t buffer, std::size_t offsets, at::IntArrayRef shape, at::ScalarType type) {
      const std::int64_t* start = static_cast<const std::int64_t*>(buffers[offsets]) + i;
      ensure(start[1] - start[0] == c10::multiply_integers(shape), "a sequence ends where the next starts");
      return at::from_blob(static_cast<char*>(buffers[buffer]) + *start * at::elementSize(type), shape, type)
          .transpose(0, 1);
    };
    const auto of_queries = [&](std::size_t buffer) {
      return part(buffer, query_offsets, {queries, sizes.heads, sizes.head_dim}, at::kBFloat16);
    };
    const auto of_keys = [&](std::size_t buffer) {
      return part(buffer, key_offsets, {keys, sizes.kv_heads, sizes.head_dim}, at::kBFloat16);
    };
    const at::Tensor seen = at::ones({queries, keys}, at::kBool);
    const Sequence one{of_queries(q),
                       of_keys(k),
                       of_keys(v),
                       of_queries(output),
                       part(log_sum, log_sum_offsets, {queries, sizes.heads}, at::kFloat),
                       sizes.is_causal ? seen.tril() : seen};
    if (queries == 0) continue;
    sizes.is_backward ? one.backward(of_queries(doutput), of_queries(dq), of_keys(dk), of_keys(dv)) : one.forward();
  }
  ensure(all_queries <= sizes.queries && all_keys <= sizes.keys, "the bounds of cuDNN's graph hold");
}

}  // namespace troupe::simulator
