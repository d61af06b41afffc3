#pragma once

#include <cstddef>
#include <cstdint>

#include <troupe/kernels/layouts.hpp>

/// These single-threaded SIMD loops multiply and pack matrices. A row's result never depends on the rows beside it.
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
  /// Whether each value of the factors is two bfloat16 that follow each other in depth. It needs multiplies_pairs().
  bool has_pairs = false;
};

/// Whether the loops run on AVX-512, and the processor has its instructions for bfloat16.
bool multiplies_pairs();
/// Writes a pair for each value of two rows of bfloat16. A `second` that is null stands for zeros.
void pair_up(const std::uint16_t* first, const std::uint16_t* second, std::size_t size, std::uint32_t* pairs);

/// It suits large batches, where copying the weight into panels is cheap beside the product.
void matmul(const Product& product);

/// The type of a packed weight. Each is widened as it is loaded, and all sums are fp32.
enum class Stored : std::uint8_t { float32, bfloat16, float16, int8 };

/// Returns the bytes of a panel, whose weights are [depth, panel_width]. In int8 they are followed by a row of fp32
/// scales for each `scale_depth` rows.
constexpr std::size_t panel_bytes(Stored type, std::size_t depth) {
  const std::size_t scales = (depth + scale_depth - 1) / scale_depth;
  if (type == Stored::int8) return panel_width * (depth + sizeof(float) * scales);
  return panel_width * depth * (type == Stored::float32 ? 4 : 2);
}

struct PackedProduct {
  const float* input;  // [rows, depth]
  const void* panels;  // There are ceil(columns / panel_width) of them.
  Stored type;
  float* output;  // [rows, columns]
  std::size_t rows, depth, columns;
};

/// Computes the output columns of panels [first, last).
void packed_matmul(const PackedProduct& product, std::size_t first, std::size_t last);

/// Transposes `from` [rows, depth] into as many columns of `panel` [depth, panel_width], which is not in the cache. It
/// does not take int8. With `is_float`, `from` is float32, and else of the panel's type.
void pack_rows(const void* from, bool is_float, std::size_t rows, std::size_t depth, Stored type, void* panel);
/// Does the reverse of pack_rows(). It leaves int8 unscaled.
void unpack_rows(Stored type, const void* panel, std::size_t rows, std::size_t depth, void* to, bool is_float);
/// Rounds a whole panel to int8.
void quantize_panel(Stored type, const void* panel, std::size_t depth, void* to);

/// Copies between memory that is not in the cache, and leaves the copy there, for a checksum.
void copy_cold(const std::byte* from, std::size_t size, std::byte* to);
/// Copies to memory that is not read soon, past the cache. That spares reading it first.
void copy_away(const std::byte* from, std::size_t size, std::byte* to);

}  // namespace troupe::cpu
