#pragma once

#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/ops.hpp>

/// The GPU forms of the ops in kernels/ops.hpp, which choose them where they have passed their check. None waits for
/// the device, unless it says so.
namespace troupe::gpu {

/// Whether that kernel is to take this tensor.
inline bool takes(Op op, const at::Tensor& x) {
  return runs(op, x.device()) && (x.scalar_type() == at::kFloat || x.scalar_type() == at::kBFloat16);
}

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);
at::Tensor swiglu(const at::Tensor& gate_up);
at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape);

/// Factors in bfloat16, and `out` in float32 with its rows contiguous.
void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool accumulate);

/// Whether flash attention takes such heads.
bool has_flash_attention(HeadShape shape, const at::TensorOptions& options);
/// Waits until it has sent its plan to the device.
TreeAttention plan_tree_attention(std::span<const PromptTree> trees, HeadShape shape, at::Device device,
                                  std::int64_t window = no_window);

/// A PagedBatch on the device, in int32. A row of zeros only pads it.
struct PagedRows {
  at::Tensor rows;  // [rows, 4]
  at::Tensor page_table;
};

bool has_paged_attention(HeadShape shape, const at::TensorOptions& options);
/// What it launches depends only on the number of rows, so a graph of it serves any batch of that size.
at::Tensor paged_attention(const at::Tensor& qkv, const KvPages& cache, const PagedRows& batch, HeadShape shape,
                           std::int64_t window = no_window);
/// With `flash`, rows that follow each other in one sequence go through flash attention. Waits as the other plan does.
PagedAttention plan_paged_attention(const PagedBatch& batch, HeadShape shape, at::Device device, bool flash,
                                    std::int64_t window = no_window);

struct HeadOptions {
  enum class Method : std::uint8_t {
    /// The Hopper kernel, whose logits stay in registers.
    tiles,
    /// cuBLAS writes the logits of a slice of the vocabulary, and kernels reduce them.
    slices,
    /// The same slices, reduced by ATen.
    plain,
  };

  Method method = Method::slices;
  /// The most logits, or their gradients, that are in memory at once.
  std::int64_t slice_values = 64 << 20;
  /// The hidden states that one launch of the Hopper kernel takes, which should stay in L2.
  std::int64_t band_bytes = 20 << 20;
};

/// The fastest that may run.
HeadOptions::Method head_method(const at::Tensor& hidden, const at::Tensor& weight, bool use_tma);
/// The methods exchange the same numbers among shards, so they may differ from rank to rank.
TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient, const VocabularyShard& shard,
                                 const HeadOptions& options);

/// Waits for the draws. Logits that are not finite give the token -1.
std::vector<Draw> draw_tokens(const at::Tensor& logits, std::span<const DrawOrder> orders);

}  // namespace troupe::gpu
