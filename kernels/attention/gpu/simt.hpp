#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>
#include <troupe/kernels/layouts.hpp>

namespace troupe::simt {

/// A batch's rows, and one layer's cache. A row with no token of its own only pads the batch.
struct PagedProblem {
  Values qkv;           // [count, heads + 2 * kv_heads, head_dim]
  Values keys, values;  // [slots, kv_heads, head_dim]
  const PagedRow* rows;
  const std::int32_t* page_table;
  std::int64_t count;
  int heads, kv_heads, head_dim, window;

  TROUPE_SIMT std::int64_t in_qkv(std::int64_t row, int head) const {
    return (row * (heads + 2 * kv_heads) + head) * head_dim;
  }

  /// `position` counts the prefix too.
  TROUPE_SIMT std::int64_t in_cache(const PagedRow& row, int position, int kv_head) const {
    const bool own = position >= row.prefix.length;
    const int first = own ? row.own.first : row.prefix.first, token = own ? position - row.prefix.length : position;
    const std::int64_t slot = std::int64_t{page_table[first + token / page_tokens]} * page_tokens + token % page_tokens;
    return (slot * kv_heads + kv_head) * head_dim;
  }
};

struct StoreKv : Elementwise<StoreKv> {
  PagedProblem problem;

  TROUPE_SIMT std::int64_t items() const { return problem.count * parts_of(width(), pack_size); }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t packs = parts_of(width(), pack_size), column = item % packs * pack_size,
                       count = width() - column;
    const PagedRow row = problem.rows[item / packs];
    if (row.own.length == 0) return;
    const std::int64_t from = problem.in_qkv(item / packs, problem.heads) + column;
    const std::int64_t to = problem.in_cache(row, row.prefix.length + row.own.length - 1, 0) + column;
    problem.keys.store(to, problem.qkv.load(from, count), count);
    problem.values.store(to, problem.qkv.load(from + width(), count), count);
  }

  TROUPE_SIMT int width() const { return problem.kv_heads * problem.head_dim; }
};

/// Attention over some of a row's tokens: their highest score, and the sum of exp(score - that).
struct AttentionPart {
  float max, sum;

  /// Returns the factor that rescales this part's terms to a higher maximum score.
  TROUPE_SIMT float factor(float highest) const { return sum == 0 ? 0 : fast_exp(max - highest); }

  /// Merges `count` parts, and one dimension of their weighted values, which are `stride` apart.
  static TROUPE_SIMT AttentionPart merge(const AttentionPart* each, int count, const float* terms, std::int64_t stride,
                                         float& merged) {
    AttentionPart all{-INFINITY, 0};
    for (int i = 0; i < count; ++i) all.max = fmaxf(all.max, each[i].max);
    float total = 0;
    for (int i = 0; i < count; ++i) {
      const float factor = each[i].factor(all.max);
      all.sum += factor * each[i].sum;
      total += factor * terms[i * stride];
    }
    merged = total;
    return all;
  }
};

/// Computes attention for one query per row. A block has a few query heads of one KV head, and one of `splits`
/// stretches of its window, so that a small batch still fills the GPU. Lengths are read here, so one launch serves any
/// batch of that size.
///
/// A team of neighbouring lanes reads a token, `Packs` packs each. The teams keep their own running softmax until the
/// end. With more than one pack, the registers hold fewer heads and tokens.
template <int Packs>
struct PagedAttention {
  static constexpr int threads = 128, max_heads = Packs == 1 ? 4 : 2, tokens_at_once = Packs == 1 ? 2 : 1;
  static constexpr int max_head_dim = Packs * warp_size * pack_size;

  struct Shared {
    AttentionPart parts[max_heads][threads];              // Each team has an entry.
    float mixed[max_heads][threads * Packs * pack_size];  // Each team has an entry per dimension.
  };

  PagedProblem problem;
  int splits;
  AttentionPart* parts;  // [rows, heads, splits]
  float* mixed;          // [rows, heads, splits, head_dim]: the values, weighted by those exponentials

  TROUPE_SIMT int group() const { return problem.heads / problem.kv_heads; }
  TROUPE_SIMT int chunks() const { return (group() + max_heads - 1) / max_heads; }
  std::int64_t blocks() const { return problem.count * splits * problem.kv_heads * chunks(); }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& shared) const {
    const int block = static_cast<int>(thread.block), chunk = block % chunks(),
              kv_head = block / chunks() % problem.kv_heads;
    const int task = block / chunks() / problem.kv_heads, split = task % splits, row = task / splits;
    const int first_head = kv_head * group() + chunk * max_heads;
    const int heads = smaller(int{max_heads}, group() - chunk * max_heads), dim = problem.head_dim;
    int lanes = 1;
    while (lanes * Packs * pack_size < dim) lanes *= 2;
    const int teams = threads / lanes, team = thread.index / lanes, column = thread.index % lanes * pack_size;
    // A lane's packs lie this far apart.
    const int step = lanes * pack_size;

    const PagedRow pages = problem.rows[row];
    const int length = pages.prefix.length + pages.own.length, seen = smaller(length, problem.window);
    const int stretch = (seen + splits - 1) / splits, start = length - seen + split * stretch;
    const int end = smaller(length, start + stretch);
    const float scale = 1 / sqrtf(static_cast<float>(dim));
    Pack queries[max_heads][Packs], sums[max_heads][Packs];
    AttentionPart running[max_heads];
    TROUPE_UNROLL
    for (int h = 0; h < max_heads; ++h) {
      TROUPE_UNROLL
      for (int p = 0; p < Packs; ++p) {
        const int first = column + p * step;
        queries[h][p] = problem.qkv.load(problem.in_qkv(row, first_head + h) + first, h < heads ? dim - first : 0);
        sums[h][p] = {};
      }
      running[h] = {-INFINITY, 0};
    }
    for (int base = start; base < end; base += teams * tokens_at_once) {
      std::int64_t places[tokens_at_once];
      TROUPE_UNROLL
      for (int t = 0; t < tokens_at_once; ++t) {
        places[t] = problem.in_cache(pages, smaller(base + t * teams + team, end - 1), kv_head) + column;
      }
      Pack keys[Packs][tokens_at_once], values[Packs][tokens_at_once];
      TROUPE_UNROLL
      for (int p = 0; p < Packs; ++p) {
        Values::load_both(problem.keys, problem.values, places, dim - column - p * step, keys[p], values[p]);
        TROUPE_UNROLL
        for (std::int64_t& place : places) place += step;
      }
      TROUPE_UNROLL
      for (int h = 0; h < max_heads; ++h) {
        TROUPE_UNROLL
        for (int t = 0; t < tokens_at_once && h < heads; ++t) {
          const float score = reduce_lanes(thread, dot(queries[h], keys, t), Sum(), lanes) * scale;
          if (base + t * teams + team < end) add(score, values, t, running[h], sums[h]);
        }
      }
    }

    TROUPE_UNROLL
    for (int h = 0; h < max_heads; ++h) {
      if (column == 0) shared.parts[h][team] = running[h];
      TROUPE_UNROLL
      for (int j = 0; j < Packs * pack_size; ++j)
        shared.mixed[h][(team * Packs + j / pack_size) * step + column + j % pack_size] =
            sums[h][j / pack_size].at[j % pack_size];
    }
    thread.sync();
    for (int i = thread.index; i < heads * dim; i += threads) {
      const int h = i / dim, d = i % dim;
      const std::int64_t out = (std::int64_t{row} * problem.heads + first_head + h) * splits + split;
      const AttentionPart all = AttentionPart::merge(shared.parts[h], teams, shared.mixed[h] + d,
                                                     std::int64_t{step} * Packs, mixed[out * dim + d]);
      if (d == 0) parts[out] = all;
    }
  }

 private:
  using Tokens = Pack[Packs][tokens_at_once];

  static TROUPE_SIMT float dot(const Pack (&query)[Packs], const Tokens& keys, int token) {
    float sum = 0;
    TROUPE_UNROLL
    for (int j = 0; j < Packs * pack_size; ++j)
      sum += query[j / pack_size].at[j % pack_size] * keys[j / pack_size][token].at[j % pack_size];
    return sum;
  }

  static TROUPE_SIMT void add(float score, const Tokens& values, int token, AttentionPart& part, Pack (&sums)[Packs]) {
    const float highest = fmaxf(part.max, score), old = part.factor(highest), weight = fast_exp(score - highest);
    part = {highest, part.sum * old + weight};
    TROUPE_UNROLL
    for (int j = 0; j < Packs * pack_size; ++j) {
      float& sum = sums[j / pack_size].at[j % pack_size];
      sum = sum * old + weight * values[j / pack_size][token].at[j % pack_size];
    }
  }
};

/// Ends a PagedAttention. A row that only pads gets zeros.
struct MergeSplits : Elementwise<MergeSplits> {
  const AttentionPart* parts;
  const float* mixed;
  Values output;  // [queries, head_dim]
  std::int64_t queries;
  int splits, head_dim;

  TROUPE_SIMT std::int64_t items() const { return queries * head_dim; }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t first = item / head_dim * splits;
    float total = 0;
    const float sum =
        AttentionPart::merge(parts + first, splits, mixed + first * head_dim + item % head_dim, head_dim, total).sum;
    output.set(item, sum == 0 ? 0 : total / sum);
  }
};

}  // namespace troupe::simt
