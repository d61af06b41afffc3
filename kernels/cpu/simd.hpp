#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <troupe/kernels/layouts.hpp>

/// Single-threaded SIMD loops over raw fp32 memory. Each is compiled for AVX-512, AVX2 and SSE2, and the best that
/// the processor has is chosen at run time. A row's result never depends on the rows beside it.
namespace troupe::cpu {

/// One of the two strides is 1.
struct Matrix {
  const float* data;
  std::size_t row_stride, column_stride;

  const float* at(std::size_t row, std::size_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

struct Product {
  Matrix left, right;  // [rows, depth] and [depth, columns]
  float* output;
  std::size_t output_stride, rows, depth, columns;
  bool accumulate;
};

/// For large batches, where copying the weight into panels is cheap beside the product.
void matmul(const Product& product);

/// The type of a packed weight. Each is widened as it is loaded, and all sums are fp32.
enum class Stored : std::uint8_t { float32, bfloat16, float16, int8 };

/// The weights of a panel, [depth, panel_width]. In int8 they are followed by a row of fp32 scales for each
/// `scale_depth` rows.
constexpr std::size_t panel_bytes(Stored type, std::size_t depth) {
  const std::size_t scales = (depth + scale_depth - 1) / scale_depth;
  if (type == Stored::int8) return panel_width * (depth + sizeof(float) * scales);
  return panel_width * depth * (type == Stored::float32 ? 4 : 2);
}

struct PackedProduct {
  const float* input;  // [rows, depth]
  const void* panels;  // ceil(columns / panel_width) of them
  Stored type;
  float* output;  // [rows, columns]
  std::size_t rows, depth, columns;
};

/// Computes the output columns of panels [first, last).
void packed_matmul(const PackedProduct& product, std::size_t first, std::size_t last);

/// Transposes `from` [rows, depth] into as many columns of `panel` [depth, panel_width], which is not in the cache.
/// Not for int8.
void pack_rows(const float* from, std::size_t rows, std::size_t depth, Stored type, void* panel);
/// The reverse. It leaves int8 unscaled.
void unpack_rows(Stored type, const void* panel, std::size_t rows, std::size_t depth, float* to);
/// Rounds a whole panel to int8.
void quantize_panel(Stored type, const void* panel, std::size_t depth, void* to);

/// Copies between memory that is not in the cache, and leaves the copy there, for a checksum.
void copy_cold(const std::byte* from, std::size_t size, std::byte* to);

/// Returns 1 / rms, which the backward pass needs.
float rms_norm(const float* x, const float* weight, float epsilon, std::size_t size, float* out);
/// Writes `dx` and adds to `dweight`.
void rms_norm_backward(const float* dy, const float* x, const float* weight, float inverse_rms, std::size_t size,
                       float* dx, float* dweight);

/// `gate_up` and `dgate_up` hold `size` gates, then `size` values.
void swiglu(const float* gate_up, std::size_t size, float* out);
void swiglu_backward(const float* dy, const float* gate_up, std::size_t size, float* dgate_up);

/// Rotates `heads` heads of 2 * `half` values each; a `direction` of -1 undoes the rotation.
void rotate(const float* x, const float* cos, const float* sin, float direction, std::size_t heads, std::size_t half,
            float* out);

double sum_of_squares(const float* x, std::size_t size);

float maximum(const float* x, std::size_t size);

/// With s = (logit - max) * scale: the sums of exp(s) and of s * exp(s).
struct ExpSums {
  float plain, weighted;
};
ExpSums exp_sums(const float* logits, std::size_t size, float max, float scale);
/// Writes exp((logit - max) * scale) and returns the sum. `out` may be `logits`.
float exp_shifted(const float* logits, std::size_t size, float max, float scale, float* out);
/// With s as above, replaces each logit by exp(s) * (constant + slope * s).
void exp_affine(float* logits, std::size_t size, float max, float scale, float constant, float slope);

/// The query heads that share one KV head, for one row.
struct PagedQuery {
  const float* queries;  // [heads, head_dim]
  const float* keys;     // this KV head in page 0: [head_dim, page_tokens]
  const float* values;   // this KV head in page 0: [page_tokens, head_dim]
  std::size_t page_stride, heads, head_dim;
  std::span<const std::int32_t> page_table;
  PagedRow row;
  std::size_t passed;  // of the row's first tokens, those outside its window
  float* output;       // [heads, head_dim]
};
void paged_attention(const PagedQuery& query);

/// The query heads that share one KV head, for consecutive rows of a packed batch that have the same prompt, or none.
/// Each pointer is to the batch's first row.
struct TreeQueries {
  const float* queries;
  const float *keys, *values;  // [rows, head_dim]
  float* output;
  float* log_sums;                          // [rows, heads]
  std::span<const std::int32_t> positions;  // of each row, in its own prompt or completion
  std::size_t query_stride, output_stride, heads, head_dim, window;
  std::size_t first_row, rows, prompt_end, prompt_rows;
};
/// Unlike the others, it may round a row's sums differently in another batch.
void tree_attention(const TreeQueries& run);

/// Each lies like the values that it is the gradient of.
struct TreeGradients {
  const float* output;
  float* queries;
  /// They are added to. The prompt's terms go to the rows that end at `prompt_end`.
  float *keys, *values;
  std::size_t prompt_end;
};
void tree_attention_backward(const TreeQueries& run, const TreeGradients& gradients);

}  // namespace troupe::cpu
