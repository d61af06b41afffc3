#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <hwy/aligned_allocator.h>

#include <troupe/kernels/attention/cpu/loops.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/attention/cpu/forest.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/matmul/cpu/tile-inl.hpp>
// clang-format on

// Scores lie transposed: a row per key, and a lane per query. So a softmax has no sum across lanes, the scores are a
// panel for the next product as they are, and keys and values are never copied.
HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

constexpr std::size_t tile_queries = panel_width;
// The scores of this many keys, and their gradients, stay in L1.
constexpr std::size_t chunk_keys = 96;
constexpr float hidden_score = -std::numeric_limits<float>::infinity();

using PerQuery = std::array<float, tile_queries>;

/// Computes out [rows, columns] = left * panel. With `accumulate` it adds to `out`.
template <Order LeftOrder>
void times_panel(const float* left, std::size_t rows, std::size_t depth, const float* panel, float* out,
                 std::size_t out_stride, std::size_t columns, bool accumulate) {
  constexpr bool by_row = LeftOrder == Order::by_row;
  each_part(rows, max_tile_rows, [&](std::size_t row, std::size_t height) HWY_ATTR {
    for (std::size_t column = 0; column < columns; column += tile_columns) {
      multiply_tile<Fetch::nothing, LeftOrder, float>(height, {.input = left + (by_row ? row * depth : row),
                                                               .weights = panel + column,
                                                               .output = out + row * out_stride + column,
                                                               .depth = depth,
                                                               .input_stride = by_row ? depth : rows,
                                                               .output_stride = out_stride,
                                                               .columns = std::min(tile_columns, columns - column),
                                                               .accumulate = accumulate});
    }
  });
}

/// The rows [first, end) that each query of a tile attends to.
struct SeenKeys {
  void set(std::size_t query, std::size_t first_key, std::size_t end_key) {
    if (first_key == end_key) return;
    first[query] = static_cast<std::int32_t>(first_key);
    end[query] = static_cast<std::int32_t>(end_key);
    lowest = std::min(lowest, first_key);
    highest = std::max(highest, end_key);
  }

  /// Takes the scores of one key for the queries from `query` on, and masks those whose query does not see the key.
  HWY_INLINE Vec hide(Vec scores, std::size_t key, std::size_t query) const {
    const hn::RebindToSigned<decltype(tag)> whole;
    const auto row = hn::Set(whole, static_cast<std::int32_t>(key));
    const auto outside =
        hn::Or(hn::Lt(row, hn::LoadU(whole, &first[query])), hn::Ge(row, hn::LoadU(whole, &end[query])));
    return hn::IfThenElse(hn::RebindMask(tag, outside), splat(hidden_score), scores);
  }

  std::array<std::int32_t, tile_queries> first{}, end{};
  std::size_t lowest = std::numeric_limits<std::size_t>::max(), highest = 0;
};

/// Consecutive queries of a run: each row's heads, then the next row's.
class QueryTile {
 public:
  QueryTile(const ForestQueries& run, std::size_t first)
      : run_(run), first_(first), count_(std::min(tile_queries, run.rows * run.heads - first)) {
    for (std::size_t i = 0; i < count_; ++i) {
      own_.set(i, row(i) + 1 - std::min(own_keys(i), run.window), row(i) + 1);
    }
  }

  std::size_t count() const { return count_; }
  /// Returns where a query's values start, in a matrix with `stride` between rows and `width` between heads.
  std::size_t offset(std::size_t query, std::size_t stride, std::size_t width) const {
    return row(query) * stride + (first_ + query) % run_.heads * width;
  }

  /// Calls body(seen, first key, keys, the row that takes the first key's gradient).
  template <class Body>
  HWY_INLINE void each_chunk(const Body& body) const {
    const auto in_chunks = [&](const SeenKeys& seen, std::size_t shift) HWY_ATTR {
      if (seen.highest == 0) return;
      each_part(seen.highest - seen.lowest, chunk_keys, [&](std::size_t key, std::size_t keys) HWY_ATTR {
        body(seen, seen.lowest + key, keys, seen.lowest + key + shift);
      });
    };
    for (const auto& [first_row, rows, distance, first_sum] : run_.ancestors) {
      SeenKeys seen;
      for (std::size_t i = 0; i < count_; ++i) {
        const std::size_t room = run_.window - std::min(run_.window, own_keys(i) + distance);
        seen.set(i, first_row + rows - std::min(rows, room), first_row + rows);
      }
      in_chunks(seen, first_sum - first_row);
    }
    in_chunks(own_, 0);
  }

 private:
  std::size_t own_keys(std::size_t query) const { return run_.positions[row(query)] + 1; }
  std::size_t row(std::size_t query) const { return run_.first_row + (first_ + query) / run_.heads; }

  const ForestQueries& run_;
  std::size_t first_, count_;
  SeenKeys own_;
};

/// A head's values for each query of a tile, in both orders.
class HeadValues {
 public:
  explicit HeadValues(std::size_t dim)
      : dim_(dim),
        size_(hwy::RoundUpTo(dim, panel_width) * tile_queries),
        data_(hwy::AllocateAligned<float>(2 * size_)) {
    std::fill_n(data_.get(), 2 * size_, 0.0F);
  }

  /// [head_dim, tile_queries]
  float* by_dimension() { return data_.get(); }
  /// Returns [tile_queries, panel_width], of the dimensions from `first` on.
  float* by_query(std::size_t first) { return data_.get() + size_ + first * tile_queries; }

  void zero() { std::fill_n(by_dimension(), size_, 0.0F); }

  void gather(const QueryTile& tile, const float* from, std::size_t stride, float scale) {
    if (tile.count() < tile_queries) std::fill_n(by_query(0), size_, 0.0F);
    each_piece(tile, stride, [&](std::size_t, std::size_t outside, float* inside, std::size_t n) HWY_ATTR {
      store(hn::Mul(load(from + outside, n), splat(scale)), inside);
    });
    for (std::size_t d = 0; d < dim_; d += panel_width) {
      transpose(by_query(d), panel_width, tile_queries, panel_width, by_dimension() + d * tile_queries, tile_queries);
    }
  }

  /// Writes by_dimension(), times each query's scale.
  void scatter(const QueryTile& tile, float* to, std::size_t stride, const PerQuery& scales) {
    for (std::size_t d = 0; d < dim_; d += panel_width) {
      transpose(by_dimension() + d * tile_queries, tile_queries, panel_width, tile_queries, by_query(d), panel_width);
    }
    each_piece(tile, stride, [&](std::size_t query, std::size_t outside, const float* inside, std::size_t n) HWY_ATTR {
      store(hn::Mul(load(inside), splat(scales[query])), to + outside, n);
    });
  }

  /// sums [keys, head_dim] += weights [keys, tile_queries] * these values
  void add_weighted(const float* weights, std::size_t keys, float* sums) {
    for (std::size_t d = 0; d < dim_; d += panel_width) {
      times_panel<Order::by_row>(weights, keys, tile_queries, by_query(d), sums + d, dim_,
                                 std::min<std::size_t>(panel_width, dim_ - d), /*accumulate=*/true);
    }
  }

  /// scores [keys, tile_queries] = rows [keys, head_dim] * these values
  void score(const float* rows, std::size_t keys, float* scores) {
    times_panel<Order::by_row>(rows, keys, dim_, by_dimension(), scores, tile_queries, tile_queries, false);
  }

  /// These values += weights [keys, tile_queries] of rows [keys, head_dim].
  void mix(const float* rows, std::size_t keys, const float* weights) {
    times_panel<Order::by_column>(rows, dim_, keys, weights, by_dimension(), tile_queries, tile_queries, true);
  }

 private:
  template <class Body>
  HWY_INLINE void each_piece(const QueryTile& tile, std::size_t stride, const Body& body) {
    for (std::size_t query = 0; query < tile.count(); ++query) {
      const std::size_t start = tile.offset(query, stride, dim_);
      each_vector(dim_, [&](std::size_t d, std::size_t n) HWY_ATTR {
        body(query, start + d, by_query(d - d % panel_width) + query * panel_width + d % panel_width, n);
      });
    }
  }

  std::size_t dim_, size_;
  hwy::AlignedFreeUniquePtr<float[]> data_;
};

/// A softmax over keys that come a chunk at a time.
struct RunningSoftmax {
  RunningSoftmax() { max.fill(std::numeric_limits<float>::lowest()); }

  /// Turns the scores into weights, and scales what has been `mixed` so far to match them.
  void add(float* scores, const SeenKeys& seen, std::size_t first_key, std::size_t keys, float* mixed,
           std::size_t dim) {
    for (std::size_t query = 0; query < tile_queries; query += lanes) {
      Vec highest = load(&max[query]), total = hn::Zero(tag);
      for (std::size_t key = 0; key < keys; ++key) {
        float* score = scores + key * tile_queries + query;
        const Vec visible = seen.hide(load(score), first_key + key, query);
        store(visible, score);
        highest = hn::Max(highest, visible);
      }
      for (std::size_t at = query; at < keys * tile_queries; at += tile_queries) {
        const Vec weight = exp_flushed(hn::Sub(load(scores + at), highest));
        store(weight, scores + at);
        total = hn::Add(total, weight);
      }
      const Vec factor = exp_flushed(hn::Sub(load(&max[query]), highest));
      store(hn::MulAdd(load(&sum[query]), factor, total), &sum[query]);
      store(highest, &max[query]);
      for (std::size_t at = query; at < dim * tile_queries; at += tile_queries) {
        store(hn::Mul(load(mixed + at), factor), mixed + at);
      }
    }
  }

  PerQuery max{}, sum{};
};

float score_scale(const ForestQueries& run) { return 1 / std::sqrt(static_cast<float>(run.head_dim)); }

void forest_attention(const ForestQueries& run) {
  const std::size_t dim = run.head_dim;
  HeadValues queries(dim), output(dim);
  HWY_ALIGN float scores[chunk_keys * tile_queries];
  for (std::size_t first = 0; first < run.rows * run.heads; first += tile_queries) {
    const QueryTile tile(run, first);
    queries.gather(tile, run.queries, run.query_stride, score_scale(run));
    output.zero();
    RunningSoftmax softmax;
    tile.each_chunk([&](const SeenKeys& seen, std::size_t key, std::size_t keys, std::size_t) HWY_ATTR {
      queries.score(run.keys + key * dim, keys, scores);
      softmax.add(scores, seen, key, keys, output.by_dimension(), dim);
      output.mix(run.values + key * dim, keys, scores);
    });
    PerQuery shares{};
    for (std::size_t i = 0; i < tile.count(); ++i) {
      shares[i] = 1 / softmax.sum[i];
      run.log_sums[tile.offset(i, run.heads, 1)] = softmax.max[i] + std::log(softmax.sum[i]);
    }
    output.scatter(tile, run.output, run.output_stride, shares);
  }
}

void forest_attention_backward(const ForestQueries& run, const ForestGradients& gradients) {
  const std::size_t dim = run.head_dim;
  HeadValues queries(dim), doutput(dim), dqueries(dim);
  HWY_ALIGN float weights[chunk_keys * tile_queries], slopes[chunk_keys * tile_queries];
  PerQuery scales{};
  scales.fill(score_scale(run));
  for (std::size_t first = 0; first < run.rows * run.heads; first += tile_queries) {
    const QueryTile tile(run, first);
    queries.gather(tile, run.queries, run.query_stride, score_scale(run));
    doutput.gather(tile, gradients.output, run.output_stride, 1);
    dqueries.zero();
    // The gradient of a score is its weight times how far the weight's gradient lies above their weighted mean.
    PerQuery log_sums{}, means{};
    for (std::size_t i = 0; i < tile.count(); ++i) {
      const std::size_t at = tile.offset(i, run.output_stride, dim);
      log_sums[i] = run.log_sums[tile.offset(i, run.heads, 1)];
      means[i] = dot(gradients.output + at, run.output + at, dim);
    }
    tile.each_chunk([&](const SeenKeys& seen, std::size_t first_key, std::size_t keys, std::size_t sum_row) HWY_ATTR {
      queries.score(run.keys + first_key * dim, keys, weights);
      doutput.score(run.values + first_key * dim, keys, slopes);
      for (std::size_t query = 0; query < tile_queries; query += lanes) {
        const Vec log_sum = load(&log_sums[query]), mean = load(&means[query]);
        for (std::size_t key = 0, at = query; key < keys; ++key, at += tile_queries) {
          const Vec weight = exp_flushed(seen.hide(hn::Sub(load(weights + at), log_sum), first_key + key, query));
          store(weight, weights + at);
          store(hn::Mul(weight, hn::Sub(load(slopes + at), mean)), slopes + at);
        }
      }
      dqueries.mix(run.keys + first_key * dim, keys, slopes);
      queries.add_weighted(slopes, keys, gradients.keys + sum_row * dim);
      doutput.add_weighted(weights, keys, gradients.values + sum_row * dim);
    });
    dqueries.scatter(tile, gradients.queries, run.query_stride, scales);
  }
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(forest_attention);
void forest_attention(const ForestQueries& run) { HWY_DYNAMIC_DISPATCH(forest_attention)(run); }

HWY_EXPORT(forest_attention_backward);
void forest_attention_backward(const ForestQueries& run, const ForestGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(forest_attention_backward)(run, gradients);
}

}  // namespace troupe::cpu
#endif
