#include <cmath>

#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>

#include <troupe/kernels/cuda/launch.hpp>

namespace troupe::cuda {
namespace {

using simt::ChunkAttention;
using Value = nv_bfloat16;

/// Each chunk is one of FlashInfer's requests. Those take their lengths from where the next one starts, but chunks
/// overlap in their rows and leave gaps in the page table. So these are told their lengths.
struct Params : flashinfer::BatchPrefillPagedParams<Value, Value, Value, std::int32_t> {
  const std::int32_t *rows = nullptr, *tokens = nullptr;

  __host__ __device__ std::uint32_t get_qo_len(std::uint32_t chunk) const { return rows[chunk]; }
  __host__ __device__ std::uint32_t get_kv_len(std::uint32_t chunk) const { return tokens[chunk]; }
};

/// FlashInfer takes no pointer to const.
template <class To>
To* as(const void* address) {
  return static_cast<To*>(const_cast<void*>(address));
}

Params params_of(const ChunkAttention& kernel) {
  const auto column = [&](ChunkAttention::Column which) { return as<std::int32_t>(kernel.column(which)); };
  Params params;
  params.q = as<Value>(kernel.qkv);
  params.q_stride_h = kernel.head_dim;
  params.q_stride_n = (kernel.heads + 2 * kernel.kv_heads) * kernel.head_dim;
  params.num_qo_heads = kernel.heads;
  params.group_size = flashinfer::uint_fastdiv(kernel.heads / kernel.kv_heads);
  params.paged_kv = {static_cast<std::uint32_t>(kernel.kv_heads),
                     page_tokens,
                     static_cast<std::uint32_t>(kernel.head_dim),
                     static_cast<std::uint32_t>(kernel.chunks),
                     flashinfer::QKVLayout::kNHD,
                     as<Value>(kernel.keys),
                     as<Value>(kernel.values),
                     as<std::int32_t>(kernel.page_table),
                     column(ChunkAttention::first_entry),
                     /*last_page_len=*/nullptr};
  params.o = as<Value>(kernel.parts);
  params.lse = kernel.log2_sums;
  params.sm_scale = 1 / std::sqrt(static_cast<float>(kernel.head_dim));
  params.window_left = -1;
  params.padded_batch_size = kernel.chunks;
  params.q_indptr = column(ChunkAttention::first_row);
  params.rows = column(ChunkAttention::rows);
  params.tokens = column(ChunkAttention::tokens);
  params.o_indptr = column(ChunkAttention::first_part);
  params.block_valid_mask = as<bool>(kernel.column(ChunkAttention::is_used));
  params.request_indices = column(ChunkAttention::index);
  params.qo_tile_indices = params.kv_tile_indices = column(ChunkAttention::zero);
  // It divides by this size even where it cuts no request itself. The first chunk's length is never 0.
  params.kv_chunk_size_ptr = column(ChunkAttention::tokens);
  return params;
}

template <std::uint32_t Queries, std::uint32_t HeadDim>
cudaError_t launch_sized(const Params& params, cudaStream_t stream) {
  using namespace flashinfer;
  return BatchPrefillWithPagedKVCacheDispatched<
      /*SAME_KV_STRIDES=*/true, Queries, HeadDim, HeadDim, PosEncodingMode::kNone,
      /*USE_FP16_QK_REDUCTION=*/false, MaskMode::kNone, DefaultAttention<false, false, false, false>>(
      params, /*tmp_v=*/nullptr, /*tmp_s=*/nullptr, /*enable_pdl=*/false, stream);
}

template <std::uint32_t Queries>
cudaError_t launch_for(const ChunkAttention& kernel, cudaStream_t stream) {
  if (kernel.head_dim == 64) return launch_sized<Queries, 64>(params_of(kernel), stream);
  if (kernel.head_dim == 128) return launch_sized<Queries, 128>(params_of(kernel), stream);
  return kernel.head_dim == 256 ? launch_sized<Queries, 256>(params_of(kernel), stream) : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t launch(const ChunkAttention& kernel, cudaStream_t stream) {
  return kernel.max_queries == ChunkAttention::few_queries ? launch_for<ChunkAttention::few_queries>(kernel, stream)
                                                           : launch_for<ChunkAttention::many_queries>(kernel, stream);
}

}  // namespace troupe::cuda
