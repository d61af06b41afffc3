#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/layouts.hpp>

/// These ops compute causal attention. They take rows of queries, keys and values, and return [rows, heads * head_dim].
/// A plan serves all layers of a pass that have the same window. Making it waits until a GPU has received it.
namespace troupe {

using ForestAttention = std::function<at::Tensor(const Recomputable& qkv)>;
/// `segments` must outlive the plan.
ForestAttention plan_forest_attention(std::span<const Segment> segments, HeadShape shape,
                                      const at::TensorOptions& options, std::int64_t window = no_window);

/// One layer of the KV cache. On the CPU each page is contiguous, and both tensors have the same stride between pages.
/// On a GPU each tensor lies in memory as [pages, page_tokens, kv_heads, head_dim].
struct KvPages {
  at::Tensor keys;    // [pages, kv_heads, head_dim, page_tokens]
  at::Tensor values;  // [pages, kv_heads, page_tokens, head_dim]
};

/// The pages start uninitialised.
std::vector<KvPages> make_kv_pages(std::int64_t layers, std::int64_t pages, HeadShape shape,
                                   const at::TensorOptions& options);

/// Stores each row's key and value in its page, then attends. It has no backward pass.
using PagedAttention = std::function<at::Tensor(const at::Tensor& qkv, const KvPages& cache)>;
/// `batch` must outlive the plan.
PagedAttention plan_paged_attention(const PagedBatch& batch, HeadShape shape, const at::TensorOptions& options,
                                    std::int64_t window = no_window);

/// Whether the attention plans use a GPU's kernels for heads of this shape.
bool has_flash_attention(HeadShape shape, const at::TensorOptions& options);
bool has_gpu_paged_attention(HeadShape shape, const at::TensorOptions& options);

/// Returns views of the queries, keys and values in `qkv`, each [1, heads, rows, head_dim].
inline std::array<at::Tensor, 3> split_heads(const at::Tensor& qkv, HeadShape shape) {
  const auto heads = qkv.view({1, qkv.size(0), shape.heads + 2 * shape.kv_heads, shape.head_dim}).transpose(1, 2);
  return {heads.narrow(1, 0, shape.heads), heads.narrow(1, shape.heads, shape.kv_heads),
          heads.narrow(1, shape.heads + shape.kv_heads, shape.kv_heads)};
}

namespace plain {

at::Tensor forest_attention(const at::Tensor& qkv, std::span<const Segment> segments, HeadShape shape,
                            std::int64_t window = no_window);
at::Tensor paged_attention(const at::Tensor& qkv, const KvPages& cache, const PagedBatch& batch, HeadShape shape,
                           std::int64_t window = no_window);

}  // namespace plain

namespace gpu {

/// `max_head_dim` is the limit of flash attention. `max_paged_head_dim` leaves room for the cache of latent attention.
inline constexpr std::int64_t max_head_dim = 256, max_paged_head_dim = 768;

/// It calls flash attention, or `with_cudnn` cuDNN wherever the window cuts no sequence.
ForestAttention plan_forest_attention(std::span<const Segment> segments, HeadShape shape, at::Device device,
                                      std::int64_t window = no_window, bool with_cudnn = false);

/// A PagedBatch on the device, in int32. A row of zeros only pads it.
struct PagedRows {
  at::Tensor rows;  // [rows, 4]
  at::Tensor page_table;
  /// It is the plan of a ChunkedAttention, for layers without a window. If it is undefined, our own kernel runs.
  at::Tensor chunks;
};

/// Whether FlashInfer takes such heads, and has passed its check.
bool has_flashinfer(HeadShape shape, const at::TensorOptions& options);

/// What it launches depends only on the number of rows, so a graph of it serves any batch of that size.
at::Tensor paged_attention(const at::Tensor& qkv, const KvPages& cache, const PagedRows& batch, HeadShape shape,
                           std::int64_t window = no_window);
/// The libraries that may stand in for our own kernel. `flash` takes rows that follow each other in one sequence.
struct PagedLibraries {
  bool flash = false, flashinfer = false;
};
PagedAttention plan_paged_attention(const PagedBatch& batch, HeadShape shape, at::Device device,
                                    PagedLibraries libraries, std::int64_t window = no_window);

}  // namespace gpu
}  // namespace troupe
