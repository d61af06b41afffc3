#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>

/// Attention over several sets of keys is the mean of the results for each, weighted by their sums of exponentials.
namespace troupe::simt {

/// Merges what some rows of a forest got from their ancestors at one depth into their results so far.
struct MergeAncestors : Elementwise<MergeAncestors> {
  Values output, part;                  // [rows, heads, head_dim], [count, heads, head_dim]
  const float *log_sum, *part_log_sum;  // [heads, rows], [heads, count]
  float* merged_log_sum;                // [heads, count]
  const std::int64_t* row_of;           // [count]
  std::int64_t rows, count, heads, head_dim;

  TROUPE_SIMT std::int64_t items() const { return count * heads * parts_of(head_dim, pack_size); }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t packs = parts_of(head_dim, pack_size), column = item % packs * pack_size;
    const std::int64_t i = item / packs / heads, head = item / packs % heads, row = row_of[i];
    const float so_far = log_sum[head * rows + row], added = part_log_sum[head * count + i];
    const float highest = fmaxf(so_far, added), own = fast_exp(added - highest),
                total = own + fast_exp(so_far - highest);
    const std::int64_t place = (row * heads + head) * head_dim + column;
    Pack values = output.load(place, head_dim - column);
    const Pack others = part.load((i * heads + head) * head_dim + column, head_dim - column);
    TROUPE_UNROLL
    for (int j = 0; j < pack_size; ++j) values.at[j] += (others.at[j] - values.at[j]) * (own / total);
    output.store(place, values, head_dim - column);
    if (column == 0) merged_log_sum[head * count + i] = highest + logf(total);
  }
};

/// Merges the parts that FlashInfer has written for each row. A row without any gets zeros.
struct MergeChunks : Elementwise<MergeChunks> {
  /// The parts of one row, which lie `stride` apart.
  struct Parts {
    std::int32_t first = 0, count = 0, stride = 1;
  };
  struct Row {
    Parts shared, own;
  };

  Values parts, output;    // [parts, heads, head_dim], [count, heads, head_dim]
  const float* log2_sums;  // [parts, heads]
  const Row* rows;
  std::int64_t count, heads, head_dim;

  TROUPE_SIMT std::int64_t items() const { return count * heads * (head_dim / pack_size); }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t packs = head_dim / pack_size, head = item / packs % heads;
    const Row row = rows[item / packs / heads];
    Pack mean{};
    float highest = -INFINITY, total = 0;
    for (int i = 0; i < row.shared.count + row.own.count; ++i) {
      const std::int64_t part = i < row.shared.count ? row.shared.first + i * row.shared.stride
                                                     : row.own.first + (i - row.shared.count) * row.own.stride;
      const float log2_sum = log2_sums[part * heads + head], before = highest;
      const Pack values = parts.load((part * heads + head) * head_dim + item % packs * pack_size);
      highest = fmaxf(highest, log2_sum);
      const float weight = exp2f(log2_sum - highest);
      total = total * exp2f(before - highest) + weight;
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) mean.at[j] += (values.at[j] - mean.at[j]) * (weight / total);
    }
    output.store(item * pack_size, mean);
  }
};

}  // namespace troupe::simt
