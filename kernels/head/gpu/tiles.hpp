#pragma once

#include <troupe/kernels/head/gpu/simt.hpp>

/// These are the epilogues of the Hopper head. Each gets a tile of logits in the registers of one warpgroup, as WGMMA
/// leaves it.
namespace troupe::simt {

/// Which logits of a tile a thread has: two rows in every 64, and in every eight columns two. Four neighbouring lanes
/// have a row.
template <int Rows, int Columns>
struct HeadTile {
  static constexpr int rows = Rows, columns = Columns, threads = 128, row_lanes = 4;
  static constexpr int own_rows = Rows / 32, per_row = Columns / row_lanes;
  /// One cluster takes this many tiles above each other, and loads their weights once.
  static constexpr int cluster = 2;

  static TROUPE_SIMT constexpr int row_of(int thread, int own) {
    return own / 2 * 64 + thread / warp_size * 16 + thread % warp_size / row_lanes + own % 2 * 8;
  }
  static TROUPE_SIMT constexpr int column_of(int thread, int i) { return i / 2 * 8 + thread % row_lanes * 2 + i % 2; }
  /// Returns where logit `i` of that row lies among the thread's accumulators.
  static TROUPE_SIMT constexpr int accumulator_of(int own, int i) {
    return own / 2 * 2 * per_row + i / 2 * 4 + own % 2 * 2 + i % 2;
  }
};

using WideTile = HeadTile<64, 256>;
/// It reads a quarter less from L2 for each logit, and leaves its epilogue fewer registers.
using TallTile = HeadTile<128, 192>;

/// The logits hidden * transpose(weight) of a window, both in bfloat16. `depth` is a multiple of 8, and both start on
/// 16 bytes. TMA reads zeros past their ends, and a cluster may have a tile that lies wholly outside.
struct HeadProduct {
  const void* hidden;  // [rows, depth]
  const void* weight;  // [columns, depth]
  int depth;
  LogitWindow window;
};

template <class Shape>
struct TileSums {
  using Tile = Shape;

  HeadProduct product;
  SoftmaxPart* parts;  // [tiles across, stride]
  std::int64_t stride;

  template <class Thread, class Logits>
  TROUPE_SIMT void finish(const Thread& thread, const Logits& logits, int tile_row, int tile_column) const {
    const int columns = product.window.columns - tile_column * Tile::columns;
    if (columns >= Tile::columns) {
      reduce<false>(thread, logits, tile_row, tile_column);
    } else if (columns > 0) {
      reduce<true>(thread, logits, tile_row, tile_column);
    }
  }

 private:
  template <bool Ragged, class Thread, class Logits>
  TROUPE_SIMT void reduce(const Thread& thread, const Logits& logits, int tile_row, int tile_column) const {
    const LogitWindow& window = product.window;
    // Columns count from the thread's first, so that those below are constants.
    const int first = tile_column * Tile::columns + Tile::column_of(thread.index, 0);
    const int end = window.columns - first;
    TROUPE_UNROLL
    for (int own = 0; own < Tile::own_rows; ++own) {
      const int row = tile_row * Tile::rows + Tile::row_of(thread.index, own);
      const int target = row < window.rows ? window.target_of(row) - first : -1;
      SoftmaxPart part = SoftmaxPart::none();
      TROUPE_UNROLL
      for (int i = 0; i < Tile::per_row; ++i) {
        if (!Ragged || Tile::column_of(0, i) < end) part.max = fmaxf(part.max, logits(Tile::accumulator_of(own, i)));
      }
      part.max = reduce_lanes(thread, part.max, Largest(), Tile::row_lanes);
      TROUPE_UNROLL
      for (int i = 0; i < Tile::per_row; ++i) {
        const float logit = logits(Tile::accumulator_of(own, i));
        if (!Ragged || Tile::column_of(0, i) < end) part.add(logit, window.scale);
        if (Tile::column_of(0, i) == target) part.target = logit;
      }
      part.sum = reduce_lanes(thread, part.sum, Sum(), Tile::row_lanes);
      part.weighted = reduce_lanes(thread, part.weighted, Sum(), Tile::row_lanes);
      part.target = reduce_lanes(thread, part.target, Sum(), Tile::row_lanes);
      if (row < window.rows && thread.index % Tile::row_lanes == 0) parts[tile_column * stride + row] = part;
    }
  }
};

template <class Shape>
struct TileGradient {
  using Tile = Shape;

  HeadProduct product;
  ScoreGradients scores;
  /// It holds pairs of bfloat16, [rows, stride]. A row has room for whole tiles, and what lies past the window has no
  /// meaning.
  std::uint32_t* dlogits;
  std::int64_t stride;

  template <class Thread, class Logits>
  TROUPE_SIMT void finish(const Thread& thread, const Logits& logits, int tile_row, int tile_column) const {
    const LogitWindow& window = product.window;
    if (tile_column * Tile::columns >= window.columns) return;
    const int first = tile_column * Tile::columns + Tile::column_of(thread.index, 0);
    TROUPE_UNROLL
    for (int own = 0; own < Tile::own_rows; ++own) {
      const int row = tile_row * Tile::rows + Tile::row_of(thread.index, own);
      if (row >= window.rows) continue;
      const int target = window.target_of(row) - first;
      const RowGradient gradient = scores.of(row, window.scale);
      std::uint32_t* out = dlogits + row * stride + first / 2;
      TROUPE_UNROLL
      for (int i = 0; i < Tile::per_row; i += 2) {
        const int column = Tile::column_of(0, i), at = Tile::accumulator_of(own, i);
        out[column / 2] =
            narrow_pair(gradient.of(logits(at), column == target), gradient.of(logits(at + 1), column + 1 == target));
      }
    }
  }
};

}  // namespace troupe::simt
