// The matrix products are made of this register tile and this transposition, compiled once per SIMD target.
#if defined(TROUPE_TILE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_TILE_INL
#undef TROUPE_TILE_INL
#else
#define TROUPE_TILE_INL
#endif

#include <algorithm>
#include <array>
#include <utility>

#include <troupe/kernels/cpu/simd-inl.hpp>
#include <troupe/kernels/matmul/cpu/loops.hpp>

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

// A tile is two vectors wide and as tall as the registers allow: AVX-512 has 32 of them, the others 16.
inline constexpr std::size_t max_tile_rows = lanes == 16 ? 12 : 6;
inline constexpr std::size_t tile_columns = 2 * lanes;
// Sums restart this often, which keeps their rounding errors small.
inline constexpr std::size_t sum_depth = 320;

/// How a tile's input lies: [rows, depth] or [depth, rows].
enum class Order : std::uint8_t { by_row, by_column };
/// A tile fetches nothing, weights that several tiles will read, or weights that are read once. Those do not stay in
/// the outer caches, which then keep the rest of a step's data.
enum class Fetch : std::uint8_t { nothing, ahead, once };

/// Two bfloat16 in the place of a float32. One instruction multiplies both, at twice the rate of float32.
struct Pair {
  float bits;
};

HWY_INLINE Vec load(const Pair* from) { return load(&from->bits); }

template <class Weight>
HWY_INLINE Vec multiply_add(Vec x, Vec weights, Vec sum) {
#if HWY_TARGET == HWY_AVX3
  // It is in assembly, since Highway has it only in a further target, for which every kernel would be compiled again.
  if constexpr (std::is_same_v<Weight, Pair>) {
    auto raw = sum.raw;
    asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(x.raw), "v"(weights.raw));
    return Vec{raw};
  }
#endif
  return hn::MulAdd(x, weights, sum);
}

template <class Weight>
struct Tile {
  const float* input;
  const Weight* weights;  // [depth, panel_width]
  float* output;
  std::size_t depth, input_stride, output_stride, columns;
  bool accumulate;
  // This memory is fetched while the tile computes, `ahead_step` bytes for each step in depth.
  const char* ahead = nullptr;
  std::size_t ahead_step = 0;
  const float* scales = nullptr;  // [depth / scale_depth, panel_width], for int8
};

/// Writes all tile_columns.
template <std::size_t Rows, Fetch Fetches, Order InputOrder, class Weight>
HWY_NOINLINE void multiply_rows(const Tile<Weight>& tile) {
  constexpr bool by_row = InputOrder == Order::by_row, scaled = sizeof(Weight) == 1;
  constexpr std::size_t part_depth = scaled ? scale_depth : sum_depth;
  const std::size_t depth = tile.depth, step = tile.ahead_step;
  const std::size_t row_step = by_row ? tile.input_stride : 1, depth_step = by_row ? 1 : tile.input_stride;
  float* const output = tile.output;
  const std::size_t output_stride = tile.output_stride;
  const Weight* weights = tile.weights;
  const char* ahead = tile.ahead;
  for (std::size_t begin = 0; begin < depth; begin += part_depth) {
    Vec low[Rows], high[Rows];
    HWY_UNROLL(12)
    for (std::size_t r = 0; r < Rows; ++r) {
      low[r] = high[r] = hn::Zero(tag);
      __builtin_prefetch(output + r * output_stride, 1, 3);
      __builtin_prefetch(output + r * output_stride + tile_columns - 1, 1, 3);
    }
    // Rows are addressed from one base per four, because a pointer for each would not fit the registers.
    const float* bases[(Rows + 3) / 4];
    HWY_UNROLL(3)
    for (std::size_t r = 0; r < Rows; r += 4) bases[r / 4] = tile.input + r * row_step + begin * depth_step;
    HWY_UNROLL(4)
    for (std::size_t k = std::min(part_depth, depth - begin); k > 0; --k) {
      const Vec w_low = load(weights), w_high = load(weights + lanes);
      weights += panel_width;
      if constexpr (Fetches != Fetch::nothing) {
        constexpr int locality = Fetches == Fetch::once ? 0 : 2;
        __builtin_prefetch(ahead, 0, locality);
        if constexpr (tile_columns * sizeof(Weight) > 64) __builtin_prefetch(ahead + 64, 0, locality);
        ahead += step;
      }
      HWY_UNROLL(12)
      for (std::size_t r = 0; r < Rows; ++r) {
        const Vec x = splat(bases[r / 4][r % 4 * row_step]);
        low[r] = multiply_add<Weight>(x, w_low, low[r]);
        high[r] = multiply_add<Weight>(x, w_high, high[r]);
      }
      // Left as a loop, this would keep the bases in memory.
      HWY_UNROLL(3)
      for (std::size_t r = 0; r < Rows; r += 4) bases[r / 4] += depth_step;
    }
    const bool adds = begin > 0 || tile.accumulate;
    HWY_UNROLL(12)
    for (std::size_t r = 0; r < Rows; ++r) {
      float* out = output + r * output_stride;
      if constexpr (scaled) {
        const float* scales = tile.scales + begin / scale_depth * panel_width;
        low[r] = hn::MulAdd(low[r], load(scales), adds ? load(out) : hn::Zero(tag));
        high[r] = hn::MulAdd(high[r], load(scales + lanes), adds ? load(out + lanes) : hn::Zero(tag));
      } else if (adds) {
        low[r] = hn::Add(low[r], load(out));
        high[r] = hn::Add(high[r], load(out + lanes));
      }
      store(low[r], out);
      store(high[r], out + lanes);
    }
  }
}

template <Fetch Fetches, Order InputOrder, class Weight, std::size_t... Index>
constexpr auto tiles_by_rows(std::index_sequence<Index...> /*rows*/) {
  return std::array{&multiply_rows<Index + 1, Fetches, InputOrder, Weight>...};
}

template <Fetch Fetches, Order InputOrder, class Weight>
HWY_INLINE void multiply_tile(std::size_t rows, const Tile<Weight>& tile) {
  static constexpr auto by_rows = tiles_by_rows<Fetches, InputOrder, Weight>(std::make_index_sequence<max_tile_rows>());
  if (tile.columns == tile_columns) return by_rows[rows - 1](tile);
  // The tile goes through a copy, which keeps masked stores out of the tiles: on Zen 3 they cost as much as 30 steps in
  // depth.
  float whole[max_tile_rows * tile_columns] = {};
  Tile<Weight> widened = tile;
  widened.output = whole;
  widened.output_stride = tile_columns;
  for (std::size_t r = 0; r < rows && tile.accumulate; ++r) {
    std::copy_n(tile.output + r * tile.output_stride, tile.columns, whole + r * tile_columns);
  }
  by_rows[rows - 1](widened);
  for (std::size_t r = 0; r < rows; ++r) {
    std::copy_n(whole + r * tile_columns, tile.columns, tile.output + r * tile.output_stride);
  }
}

/// Calls body(weights) with a pointer of their type.
template <class Body>
HWY_INLINE void as_stored(Stored type, const void* weights, const Body& body) {
  switch (type) {
    case Stored::float32:
      return body(static_cast<const float*>(weights));
    case Stored::bfloat16:
      return body(static_cast<const hwy::bfloat16_t*>(weights));
    case Stored::float16:
      return body(static_cast<const hwy::float16_t*>(weights));
    case Stored::int8:
      return body(static_cast<const std::int8_t*>(weights));
  }
}

/// It takes at most `lanes` in each direction.
template <class From, class To>
HWY_INLINE void transpose_block(const From* from, std::size_t from_stride, std::size_t rows, std::size_t columns,
                                To* to, std::size_t to_stride) {
  Vec block[lanes];
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < lanes; ++i) block[i] = i < rows ? load(from + i * from_stride, columns) : hn::Zero(tag);
  // A perfect shuffle, log2(lanes) times over, transposes the block.
  HWY_UNROLL(4)
  for (std::size_t round = 1; round < lanes; round *= 2) {
    Vec mixed[lanes];
    HWY_UNROLL(8)
    for (std::size_t i = 0; i < lanes / 2; ++i) {
      mixed[2 * i] = hn::InterleaveWholeLower(tag, block[i], block[i + lanes / 2]);
      mixed[2 * i + 1] = hn::InterleaveWholeUpper(tag, block[i], block[i + lanes / 2]);
    }
    HWY_UNROLL(16)
    for (std::size_t i = 0; i < lanes; ++i) block[i] = mixed[i];
  }
  HWY_UNROLL(16)
  for (std::size_t i = 0; i < lanes; ++i) {
    if (i < columns) store(block[i], to + i * to_stride, rows);
  }
}

/// to[column * to_stride + row] = from[row * from_stride + column]
template <class From, class To>
void transpose(const From* from, std::size_t from_stride, std::size_t rows, std::size_t columns, To* to,
               std::size_t to_stride) {
  each_vector(rows, [&](std::size_t row, std::size_t height) HWY_ATTR {
    each_vector(columns, [&](std::size_t column, std::size_t width) HWY_ATTR {
      const From* source = from + row * from_stride + column;
      To* target = to + column * to_stride + row;
      // With constant sizes there are no masks.
      if (height == lanes && width == lanes)
        return transpose_block(source, from_stride, lanes, lanes, target, to_stride);
      transpose_block(source, from_stride, height, width, target, to_stride);
    });
  });
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
