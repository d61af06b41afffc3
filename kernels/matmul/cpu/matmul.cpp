#include <hwy/aligned_allocator.h>

#include <troupe/kernels/matmul/cpu/loops.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/matmul/cpu/matmul.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/matmul/cpu/tile-inl.hpp>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

template <class Weight>
void multiply_packed_panel(const PackedProduct& product, const Weight* panels, std::size_t panel, std::size_t first_row,
                           std::size_t rows) {
  const std::size_t depth = product.depth, bytes = panel_bytes(product.type, depth);
  const auto* weights = reinterpret_cast<const Weight*>(reinterpret_cast<const char*>(panels) + panel * bytes);
  const auto* scales = reinterpret_cast<const float*>(weights + depth * panel_width);
  // The next panel comes from memory while this one is used. Each tile fetches a part of it.
  const std::size_t tiles = hwy::DivCeil(rows, max_tile_rows) * (panel_width / tile_columns);
  const std::size_t step = hwy::DivCeil(bytes, tiles * depth);
  // A single tile reads each weight once, so it fetches just ahead of itself. That gains on AMD's processors, and only
  // in float32: narrower weights take about as long to multiply as to read.
  const bool reads_once = std::is_same_v<Weight, float> && tiles == 1 && __builtin_cpu_is("amd") != 0;
  const auto* ahead = reinterpret_cast<const char*>(weights) + (reads_once ? 4096 : bytes);
  const std::size_t width = std::min<std::size_t>(panel_width, product.columns - panel * panel_width);
  each_part(rows, max_tile_rows, [&](std::size_t row, std::size_t height) HWY_ATTR {
    float* output = product.output + (first_row + row) * product.columns + panel * panel_width;
    for (std::size_t column = 0; column < width; column += tile_columns, ahead += step * depth) {
      const Tile<Weight> tile{.input = product.input + (first_row + row) * depth,
                              .weights = weights + column,
                              .output = output + column,
                              .depth = depth,
                              .input_stride = depth,
                              .output_stride = product.columns,
                              .columns = std::min(tile_columns, width - column),
                              .accumulate = false,
                              .ahead = ahead,
                              .ahead_step = step,
                              .scales = scales + column};
      if constexpr (std::is_same_v<Weight, float>) {
        if (reads_once) return multiply_tile<Fetch::once, Order::by_row>(height, tile);
      }
      multiply_tile<Fetch::ahead, Order::by_row>(height, tile);
    }
  });
}

void packed_matmul(const PackedProduct& product, std::size_t first, std::size_t last) {
  // The input rows of one pass over the weights stay in L2.
  constexpr std::size_t pass_rows = 96;
  as_stored(product.type, product.panels, [&](const auto* panels) HWY_ATTR {
    each_part(product.rows, pass_rows, [&](std::size_t row, std::size_t rows) HWY_ATTR {
      for (std::size_t panel = first; panel < last; ++panel) multiply_packed_panel(product, panels, panel, row, rows);
    });
  });
}

/// Copies a part of `matrix` to row-major memory.
void copy_part(const Matrix& matrix, std::size_t row, std::size_t rows, std::size_t column, std::size_t columns,
               float* to, std::size_t to_stride) {
  const float* from = matrix.at(row, column);
  if (matrix.column_stride != 1) return transpose(from, matrix.column_stride, columns, rows, to, to_stride);
  for (std::size_t r = 0; r < rows; ++r, from += matrix.row_stride, to += to_stride) {
    each_vector(columns, [&](std::size_t i, std::size_t n) HWY_ATTR { store(load(from + i, n), to + i, n); });
  }
}

/// Fetches a part of a matrix into L2, a few cache lines at a time.
class Fetcher {
 public:
  Fetcher(const Matrix& matrix, std::size_t row, std::size_t rows, std::size_t column, std::size_t columns,
          std::size_t calls)
      : run_(matrix.at(row, column)),
        stride_(std::max(matrix.row_stride, matrix.column_stride)),
        runs_(matrix.column_stride == 1 ? rows : columns),
        length_(matrix.column_stride == 1 ? columns : rows),
        per_call_(hwy::DivCeil(runs_, calls)) {}

  void advance() {
    for (std::size_t i = 0; i < per_call_ && runs_ > 0; ++i, --runs_, run_ += stride_) {
      for (std::size_t at = 0; at < length_; at += 64 / sizeof(float)) __builtin_prefetch(run_ + at, 0, 2);
    }
  }

 private:
  const float* run_;
  std::size_t stride_, runs_, length_, per_call_;
};

template <class Weight>
void multiply_blocks(const Product& product) {
  // A block of the left side stays in L2, while the right side goes by a panel at a time.
  constexpr std::size_t block_values = std::size_t{176} * 1024;
  const std::size_t max_depth = std::min(product.depth, sum_depth);
  const auto left = hwy::AllocateAligned<float>(std::min(block_values, product.rows * max_depth));
  HWY_ALIGN float panel[sum_depth * panel_width] = {};
  each_part(product.depth, sum_depth, [&](std::size_t k, std::size_t depth) HWY_ATTR {
    each_part(product.rows, block_values / depth, [&](std::size_t first_row, std::size_t rows) HWY_ATTR {
      copy_part(product.left, first_row, rows, k, depth, left.get(), depth);
      for (std::size_t first = 0; first < product.columns; first += panel_width) {
        const std::size_t width = std::min<std::size_t>(panel_width, product.columns - first);
        copy_part(product.right, k, depth, first, width, panel, panel_width);
        Fetcher next(product.right, k, depth, first + width,
                     std::min<std::size_t>(panel_width, product.columns - first - width),
                     hwy::DivCeil(rows, max_tile_rows));
        each_part(rows, max_tile_rows, [&](std::size_t row, std::size_t height) HWY_ATTR {
          next.advance();
          float* output = product.output + (first_row + row) * product.output_stride + first;
          for (std::size_t column = 0; column < width; column += tile_columns) {
            multiply_tile<Fetch::nothing, Order::by_row, Weight>(
                height,
                {&left[row * depth], reinterpret_cast<const Weight*>(panel + column), output + column, depth, depth,
                 product.output_stride, std::min(tile_columns, width - column), product.accumulate || k > 0});
          }
        });
      }
    });
  });
}

bool multiplies_pairs() { return HWY_TARGET == HWY_AVX3 && __builtin_cpu_supports("avx512bf16") != 0; }

void matmul(const Product& product) {
  if constexpr (HWY_TARGET == HWY_AVX3) {
    if (product.has_pairs) return multiply_blocks<Pair>(product);
  }
  multiply_blocks<float>(product);
}

void pair_up(const std::uint16_t* first, const std::uint16_t* second, std::size_t size, std::uint32_t* pairs) {
  if (second == nullptr) return void(std::copy_n(first, size, pairs));
  for (std::size_t i = 0; i < size; ++i) pairs[i] = first[i] | std::uint32_t{second[i]} << 16U;
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(packed_matmul);
void packed_matmul(const PackedProduct& product, std::size_t first, std::size_t last) {
  HWY_DYNAMIC_DISPATCH(packed_matmul)(product, first, last);
}

HWY_EXPORT(multiplies_pairs);
bool multiplies_pairs() { return HWY_DYNAMIC_DISPATCH(multiplies_pairs)(); }

HWY_EXPORT(pair_up);
void pair_up(const std::uint16_t* first, const std::uint16_t* second, std::size_t size, std::uint32_t* pairs) {
  HWY_DYNAMIC_DISPATCH(pair_up)(first, second, size, pairs);
}

HWY_EXPORT(matmul);
void matmul(const Product& product) { HWY_DYNAMIC_DISPATCH(matmul)(product); }

}  // namespace troupe::cpu
#endif
