#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include <troupe/kernels/attention/cpu/loops.hpp>
#include <troupe/kernels/cpu/softmax.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/attention/cpu/paged.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/cpu/simd-inl.hpp>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

// A tile has these queries times these vectors of sums, which fills the registers. Each vector of keys or values is
// loaded once for all its queries.
constexpr std::size_t max_queries = 6, tile_vectors = lanes == 16 ? 4 : 2, vectors_per_page = page_tokens / lanes;

struct Query {
  const float* query;
  float *scores, *output;
};

/// Some queries, and pages that all of them attend to.
struct Tile {
  const PagedQueries& run;
  const Query* queries;
  std::span<const PageSpan> pages;
  /// Whether the pages still have to come from memory.
  bool fetches;

  /// Returns the offset in the cache of a vector of keys, of all in these pages. Past the last it returns that again.
  std::size_t keys_at(std::size_t vector) const {
    vector = std::min(vector, pages.size() * vectors_per_page - 1);
    return pages[vector / vectors_per_page].page * run.page_stride + vector % vectors_per_page * lanes;
  }
};

/// Keys lie token-minor, so a vector holds the scores of several tokens and no sum runs across lanes. The scores of a
/// page's unused slots are overwritten by the next page, or lie past the end.
template <std::size_t Queries>
void score(const Tile& tile) {
  const std::size_t vectors = tile.pages.size() * vectors_per_page, size = tile.run.head_dim * page_tokens;
  const float* queries[Queries];
  for (std::size_t q = 0; q < Queries; ++q) queries[q] = tile.queries[q].query;
  for (std::size_t first = 0; first < vectors; first += tile_vectors) {
    const float *keys[tile_vectors], *next_keys[tile_vectors];
    Vec sums[Queries][tile_vectors];
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < tile_vectors; ++v) {
      keys[v] = tile.run.keys + tile.keys_at(first + v);
      next_keys[v] = tile.run.keys + tile.keys_at(first + tile_vectors + v);
      HWY_UNROLL(6)
      for (std::size_t q = 0; q < Queries; ++q) sums[q][v] = hn::Zero(tag);
    }
    const std::ptrdiff_t to_values = tile.run.values - tile.run.keys;
    for (std::size_t at = 0; at < size; at += page_tokens) {
      // Pages are scattered, so the hardware cannot guess which come next.
      for (std::size_t v = 0; v < tile_vectors && tile.fetches; v += vectors_per_page) {
        __builtin_prefetch(next_keys[v] + at, 0, 2);
        __builtin_prefetch(keys[v] + to_values + at, 0, 2);
      }
      Vec loaded[tile_vectors];
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < tile_vectors; ++v) loaded[v] = load(keys[v] + at);
      HWY_UNROLL(6)
      for (std::size_t q = 0; q < Queries; ++q) {
        const Vec query = splat(queries[q][at / page_tokens]);
        HWY_UNROLL(4)
        for (std::size_t v = 0; v < tile_vectors; ++v) sums[q][v] = hn::MulAdd(query, loaded[v], sums[q][v]);
      }
    }
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < tile_vectors; ++v) {
      if (first + v >= vectors) break;
      const std::size_t position =
          tile.pages[(first + v) / vectors_per_page].position + (first + v) % vectors_per_page * lanes;
      HWY_UNROLL(6)
      for (std::size_t q = 0; q < Queries; ++q) store(sums[q][v], tile.queries[q].scores + position);
    }
  }
}

/// Adds to `Vectors` vectors of `width` dimensions each, from dimension `first` on.
template <std::size_t Queries, std::size_t Vectors>
HWY_INLINE void mix_part(const Tile& tile, std::size_t first, std::size_t width) {
  const std::size_t dim = tile.run.head_dim;
  const float* weights[Queries];
  Vec sums[Queries][Vectors];
  HWY_UNROLL(6)
  for (std::size_t q = 0; q < Queries; ++q) {
    weights[q] = tile.queries[q].scores;
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Vectors; ++v) sums[q][v] = load(tile.queries[q].output + first + v * lanes, width);
  }
  for (const auto [page, tokens, position] : tile.pages) {
    const float* values = tile.run.values + page * tile.run.page_stride + first;
    for (std::ptrdiff_t token = position; token < position + tokens; ++token, values += dim) {
      Vec loaded[Vectors];
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Vectors; ++v) loaded[v] = load(values + v * lanes, width);
      HWY_UNROLL(6)
      for (std::size_t q = 0; q < Queries; ++q) {
        const Vec weight = splat(weights[q][token]);
        HWY_UNROLL(4)
        for (std::size_t v = 0; v < Vectors; ++v) sums[q][v] = hn::MulAdd(weight, loaded[v], sums[q][v]);
      }
    }
  }
  HWY_UNROLL(6)
  for (std::size_t q = 0; q < Queries; ++q) {
    HWY_UNROLL(4)
    for (std::size_t v = 0; v < Vectors; ++v) store(sums[q][v], tile.queries[q].output + first + v * lanes, width);
  }
}

/// Adds the pages' values to the outputs, weighted by the scores.
template <std::size_t Queries>
void mix(const Tile& tile) {
  const std::size_t dim = tile.run.head_dim;
  std::size_t d = 0;
  for (; d + tile_vectors * lanes <= dim; d += tile_vectors * lanes) mix_part<Queries, tile_vectors>(tile, d, lanes);
  for (; d < dim; d += lanes) mix_part<Queries, 1>(tile, d, std::min(lanes, dim - d));
}

std::size_t length_of(const SeenPages& row) { return row.pages.back().position + row.pages.back().tokens; }

void paged_attention(const PagedQueries& run) {
  using Kernels = std::array<void (*)(const Tile&), max_queries>;
  static constexpr Kernels scoring{&score<1>, &score<2>, &score<3>, &score<4>, &score<5>, &score<6>};
  static constexpr Kernels mixing{&mix<1>, &mix<2>, &mix<3>, &mix<4>, &mix<5>, &mix<6>};
  const auto apply = [&](const Kernels& kernels, std::span<const Query> some, std::span<const PageSpan> pages) {
    each_part(pages.empty() ? 0 : some.size(), max_queries, [&](std::size_t first, std::size_t count) {
      kernels[count - 1]({run, &some[first], pages, first == 0});
    });
  };

  const std::size_t dim = run.head_dim, count = run.rows.size() * run.heads;
  const std::size_t stride = length_of(std::ranges::max(run.rows, {}, length_of)) + page_tokens;
  const auto scores = std::make_unique_for_overwrite<float[]>(count * stride);
  std::vector<Query> queries(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t row = i / run.heads, head = i % run.heads * dim;
    queries[i] = {run.queries + row * run.query_stride + head, &scores[i * stride],
                  run.output + row * run.output_stride + head};
    std::fill_n(queries[i].output, dim, 0.0F);
  }
  const auto of_row = [&](std::size_t row) { return std::span(queries).subspan(row * run.heads, run.heads); };
  const std::span shared = run.rows.front().pages.first(run.shared);

  apply(scoring, queries, shared);
  std::vector<float> totals;
  for (std::size_t row = 0; row < run.rows.size(); ++row) {
    const auto& [pages, passed] = run.rows[row];
    apply(scoring, of_row(row), pages.subspan(run.shared));
    for (const Query& query : of_row(row)) {
      float* seen = std::fill_n(query.scores, passed, 0.0F);
      const std::size_t size = length_of(run.rows[row]) - passed;
      totals.push_back(exp_shifted(seen, size, maximum(seen, size), 1 / std::sqrt(static_cast<float>(dim)), seen));
    }
  }
  apply(mixing, queries, shared);
  for (std::size_t row = 0; row < run.rows.size(); ++row)
    apply(mixing, of_row(row), run.rows[row].pages.subspan(run.shared));
  for (std::size_t i = 0; i < count; ++i) {
    each_vector(dim, [&](std::size_t d, std::size_t n) HWY_ATTR {
      store(hn::Div(load(queries[i].output + d, n), splat(totals[i])), queries[i].output + d, n);
    });
  }
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(paged_attention);
void paged_attention(const PagedQueries& run) { HWY_DYNAMIC_DISPATCH(paged_attention)(run); }

}  // namespace troupe::cpu
#endif
