#include <algorithm>
#include <array>
#include <utility>

#include <troupe/kernels/cpu/simd.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/cpu/matmul.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/cpu/simd-inl.hpp>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

// A tile is two vectors wide and as tall as the registers allow: AVX-512 has 32 of them, the others 16.
constexpr std::size_t max_tile_rows = lanes == 16 ? 12 : 6;
constexpr std::size_t tile_columns = 2 * lanes;
// The input rows of one pass over the weights stay in L2.
constexpr std::size_t pass_rows = 96;
// Sums restart this often, which keeps rounding errors near those of a blocked BLAS.
constexpr std::size_t sum_depth = 256;

struct Tile {
  const float* input;
  const float* weights;
  float* output;
  std::size_t depth, output_stride, columns;
  // The next panel comes from memory while this one is used. Each tile fetches its share, `ahead_step` bytes at a time.
  const char* ahead;
  std::size_t ahead_step;
};

template <std::size_t Rows>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  const std::size_t depth = tile.depth;
  const std::size_t step = tile.ahead_step;
  const std::size_t low_count = std::min(tile.columns, lanes);
  const std::size_t high_count = tile.columns - low_count;
  const float* weights = tile.weights;
  const char* ahead = tile.ahead;
  for (std::size_t begin = 0; begin < depth; begin += sum_depth) {
    Vec low[Rows], high[Rows];
    HWY_UNROLL(12)
    for (std::size_t r = 0; r < Rows; ++r) low[r] = high[r] = hn::Zero(tag);
    // Rows are addressed from one base per four, because a pointer for each would not fit the registers.
    const float* bases[(Rows + 3) / 4];
    for (std::size_t r = 0; r < Rows; r += 4) bases[r / 4] = tile.input + r * depth + begin;
    for (std::size_t k = std::min(sum_depth, depth - begin); k > 0; --k) {
      const Vec w_low = load(weights), w_high = load(weights + lanes);
      __builtin_prefetch(ahead, 0, 2);
      if constexpr (lanes == 16) __builtin_prefetch(ahead + 64, 0, 2);
      weights += panel_width;
      ahead += step;
      HWY_UNROLL(12)
      for (std::size_t r = 0; r < Rows; ++r) {
        const Vec x = splat(bases[r / 4][r % 4 * depth]);
        low[r] = hn::MulAdd(x, w_low, low[r]);
        high[r] = hn::MulAdd(x, w_high, high[r]);
      }
      for (const float*& base : bases) ++base;
    }
    HWY_UNROLL(12)
    for (std::size_t r = 0; r < Rows; ++r) {
      float* out = tile.output + r * tile.output_stride;
      if (begin > 0) {
        low[r] = hn::Add(low[r], load(out, low_count));
        high[r] = hn::Add(high[r], load(out + low_count, high_count));
      }
      store(low[r], out, low_count);
      store(high[r], out + low_count, high_count);
    }
  }
}

template <std::size_t... Index>
constexpr auto tile_table(std::index_sequence<Index...> /*rows*/) {
  return std::array{&multiply_tile<Index + 1>...};
}

void multiply_panel(const PackedProduct& product, std::size_t panel, std::size_t first_row, std::size_t rows) {
  static constexpr auto by_rows = tile_table(std::make_index_sequence<max_tile_rows>());
  const std::size_t depth = product.depth;
  const float* weights = product.panels + panel * depth * panel_width;
  const std::size_t blocks = hwy::DivCeil(rows, max_tile_rows);
  const std::size_t step = hwy::DivCeil(panel_width * sizeof(float), blocks * (panel_width / tile_columns));
  const auto* ahead = reinterpret_cast<const char*>(weights + depth * panel_width);
  for (std::size_t block = 0; block < blocks; ++block) {
    // Blocks of even height: a last block of one row would leave the FMA units waiting.
    const std::size_t row = first_row + rows * block / blocks;
    const std::size_t height = first_row + rows * (block + 1) / blocks - row;
    for (std::size_t offset = 0; offset < panel_width; offset += tile_columns) {
      const std::size_t column = panel * panel_width + offset;
      if (column >= product.columns) break;
      by_rows[height - 1]({product.input + row * depth, weights + offset,
                           product.output + row * product.columns + column, depth, product.columns,
                           std::min(tile_columns, product.columns - column), ahead, step});
      ahead += step * depth;
    }
  }
}

void packed_matmul(const PackedProduct& product, std::size_t first, std::size_t last) {
  const std::size_t passes = hwy::DivCeil(product.rows, pass_rows);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    const std::size_t row = product.rows * pass / passes;
    const std::size_t rows = product.rows * (pass + 1) / passes - row;
    for (std::size_t panel = first; panel < last; ++panel) multiply_panel(product, panel, row, rows);
  }
}

void pack_panel(const float* rows, std::size_t depth, float* panel) {
  const std::size_t whole = depth / lanes * lanes;
  for (std::size_t k = 0; k < whole; k += lanes) {
    for (std::size_t row = 0; row < panel_width; row += lanes) {
      Vec block[lanes];
      for (std::size_t i = 0; i < lanes; ++i) block[i] = load(rows + (row + i) * depth + k);
      // A perfect shuffle, log2(lanes) times over, transposes the block.
      HWY_UNROLL(4)
      for (std::size_t round = 1; round < lanes; round *= 2) {
        Vec mixed[lanes];
        HWY_UNROLL(8)
        for (std::size_t i = 0; i < lanes / 2; ++i) {
          mixed[2 * i] = hn::InterleaveWholeLower(tag, block[i], block[i + lanes / 2]);
          mixed[2 * i + 1] = hn::InterleaveWholeUpper(tag, block[i], block[i + lanes / 2]);
        }
        for (std::size_t i = 0; i < lanes; ++i) block[i] = mixed[i];
      }
      for (std::size_t i = 0; i < lanes; ++i) store(block[i], panel + (k + i) * panel_width + row);
    }
  }
  for (std::size_t k = whole; k < depth; ++k) {
    for (std::size_t row = 0; row < panel_width; ++row) panel[k * panel_width + row] = rows[row * depth + k];
  }
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(packed_matmul);
void packed_matmul(const PackedProduct& product, std::size_t first, std::size_t last) {
  HWY_DYNAMIC_DISPATCH(packed_matmul)(product, first, last);
}

HWY_EXPORT(pack_panel);
void pack_panel(const float* rows, std::size_t depth, float* panel) {
  HWY_DYNAMIC_DISPATCH(pack_panel)(rows, depth, panel);
}

}  // namespace troupe::cpu
#endif
