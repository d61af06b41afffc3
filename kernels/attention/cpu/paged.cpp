#include <algorithm>
#include <array>
#include <cmath>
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

// Query heads that go over the keys and values together, so that each is loaded once for all of them.
constexpr std::size_t max_heads = 4;
constexpr std::size_t value_vectors = lanes == 16 ? 4 : 2;

/// Calls body(page's offset in the cache, position of its first token, its tokens) in order of position.
template <class Body>
HWY_INLINE void each_page(const PagedQuery& query, const Body& body) {
  std::size_t position = 0;
  for (const PageRun& run : {query.row.prefix, query.row.own}) {
    for (std::int32_t done = 0; done < run.length; done += page_tokens) {
      const std::size_t count = std::min(page_tokens, run.length - done);
      body(query.page_table[run.first + done / page_tokens] * query.page_stride, position, count);
      position += count;
    }
  }
}

/// Keys lie token-minor, so a vector holds the scores of several tokens and no sum runs across lanes. The scores of a
/// page's unused slots are overwritten by the next page, or lie past the end.
template <std::size_t Heads>
void score(const PagedQuery& query, const float* queries, float* scores, std::size_t stride) {
  const std::size_t dim = query.head_dim;
  each_page(query, [&](std::size_t page, std::size_t position, std::size_t count) HWY_ATTR {
    for (std::size_t token = 0; token < count; token += lanes) {
      const float* keys = query.keys + page + token;
      Vec even[Heads], odd[Heads];
      for (std::size_t h = 0; h < Heads; ++h) even[h] = odd[h] = hn::Zero(tag);
      for (std::size_t d = 0; d < dim; d += 2) {
        const Vec first = load(keys + d * page_tokens), second = load(keys + (d + 1) * page_tokens);
        // Pages are scattered, so the hardware cannot guess that this page's values come next.
        __builtin_prefetch(query.values + page + d * page_tokens, 0, 2);
        __builtin_prefetch(query.values + page + (d + 1) * page_tokens, 0, 2);
        HWY_UNROLL(4)
        for (std::size_t h = 0; h < Heads; ++h) {
          even[h] = hn::MulAdd(splat(queries[h * dim + d]), first, even[h]);
          odd[h] = hn::MulAdd(splat(queries[h * dim + d + 1]), second, odd[h]);
        }
      }
      for (std::size_t h = 0; h < Heads; ++h) store(hn::Add(even[h], odd[h]), scores + h * stride + position + token);
    }
  });
}

/// Sums `Vectors` vectors of `width` dimensions each, from dimension `first` on.
template <std::size_t Heads, std::size_t Vectors>
HWY_INLINE void mix(const PagedQuery& query, const float* weights, std::size_t stride, const float* totals,
                    std::size_t first, std::size_t width, float* output) {
  Vec sums[Heads][Vectors];
  for (auto& head : sums) {
    for (Vec& sum : head) sum = hn::Zero(tag);
  }
  each_page(query, [&](std::size_t page, std::size_t position, std::size_t count) HWY_ATTR {
    for (std::size_t token = 0; token < count; ++token) {
      const float* values = query.values + page + token * query.head_dim + first;
      HWY_UNROLL(4)
      for (std::size_t v = 0; v < Vectors; ++v) {
        const Vec value = load(values + v * lanes, width);
        HWY_UNROLL(4)
        for (std::size_t h = 0; h < Heads; ++h) {
          sums[h][v] = hn::MulAdd(splat(weights[h * stride + position + token]), value, sums[h][v]);
        }
      }
    }
  });
  for (std::size_t h = 0; h < Heads; ++h) {
    for (std::size_t v = 0; v < Vectors; ++v) {
      store(hn::Div(sums[h][v], splat(totals[h])), output + h * query.head_dim + first + v * lanes, width);
    }
  }
}

template <std::size_t Heads>
HWY_FLATTEN void attend(const PagedQuery& query, std::size_t first_head) {
  const std::size_t dim = query.head_dim;
  const std::size_t length = query.row.prefix.length + query.row.own.length;
  const std::size_t stride = length + page_tokens;
  std::vector<float> scores(Heads * stride);
  score<Heads>(query, query.queries + first_head * dim, scores.data(), stride);
  std::array<float, Heads> totals{};
  for (std::size_t h = 0; h < Heads; ++h) {
    float* row = std::fill_n(&scores[h * stride], query.passed, 0.0F);
    const std::size_t seen = length - query.passed;
    totals[h] = exp_shifted(row, seen, maximum(row, seen), 1 / std::sqrt(static_cast<float>(dim)), row);
  }
  float* output = query.output + first_head * dim;
  std::size_t d = 0;
  for (; d + value_vectors * lanes <= dim; d += value_vectors * lanes) {
    mix<Heads, value_vectors>(query, scores.data(), stride, totals.data(), d, lanes, output);
  }
  for (; d < dim; d += lanes) {
    mix<Heads, 1>(query, scores.data(), stride, totals.data(), d, std::min(lanes, dim - d), output);
  }
}

void paged_attention(const PagedQuery& query) {
  static constexpr std::array by_heads{&attend<1>, &attend<2>, &attend<3>, &attend<4>};
  for (std::size_t head = 0; head < query.heads; head += max_heads) {
    by_heads[std::min(max_heads, query.heads - head) - 1](query, head);
  }
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(paged_attention);
void paged_attention(const PagedQuery& query) { HWY_DYNAMIC_DISPATCH(paged_attention)(query); }

}  // namespace troupe::cpu
#endif
