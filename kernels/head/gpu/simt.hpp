#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>

/// These kernels compute the output layer's softmax in parts. A part covers a tile, a slice of the vocabulary, or a
/// rank's shard.
namespace troupe::simt {

/// With s = (logit - max) * scale over some of a row's logits, it holds the sums of exp(s) and of s * exp(s), and the
/// target's logit or 0.
struct alignas(16) SoftmaxPart {
  float max, sum, weighted, target;

  static TROUPE_SIMT SoftmaxPart none() { return {-INFINITY, 0, 0, 0}; }

  /// Adds a logit that is not above `max`.
  TROUPE_SIMT void add(float logit, float scale) {
    const float s = (logit - max) * scale, weight = fast_exp(s);
    sum += weight;
    weighted += s * weight;
  }

  TROUPE_SIMT void merge(const SoftmaxPart& other, float scale) {
    const float highest = fmaxf(max, other.max);
    const SoftmaxPart a = under(highest, scale), b = other.under(highest, scale);
    *this = {highest, a.sum + b.sum, a.weighted + b.weighted, target + other.target};
  }

  /// Returns this part with its terms rescaled to a higher maximum.
  TROUPE_SIMT SoftmaxPart under(float highest, float scale) const {
    if (sum == 0) return {highest, 0, 0, target};
    const float shift = (max - highest) * scale, factor = fast_exp(shift);
    return {highest, factor * sum, factor * (weighted + shift * sum), target};
  }
};

/// Some rows and some consecutive tokens of the vocabulary.
struct LogitWindow {
  const std::int64_t* targets;  // [rows]
  std::int64_t first_token;
  int rows, columns;
  float scale;

  /// Returns the column of the row's target, or -1 if that lies outside the window.
  TROUPE_SIMT int target_of(int row) const {
    const std::int64_t column = targets[row] - first_token;
    return column >= 0 && column < columns ? static_cast<int>(column) : -1;
  }
};

/// With p = exp(s) / sum: d logprob / ds = onehot - p, and d entropy / ds = -p * (s - mean of s).
struct RowGradient {
  float max, scale, constant, slope, at_target;

  TROUPE_SIMT float of(float logit, bool is_target) const {
    const float s = (logit - max) * scale;
    return fast_exp(s) * (constant + slope * s) + (is_target ? at_target : 0);
  }
};

/// Each array has an entry per row.
struct ScoreGradients {
  const SoftmaxPart* whole;
  const float *dlogprob, *dentropy;

  TROUPE_SIMT RowGradient of(int row, float scale) const {
    const SoftmaxPart part = whole[row];
    const float factor = scale / part.sum;
    return {part.max, scale, factor * (dentropy[row] * part.weighted / part.sum - dlogprob[row]),
            -factor * dentropy[row], scale * dlogprob[row]};
  }
};

/// It takes the sums from logits in memory, with a block for each row.
struct SliceSums {
  static constexpr int threads = 256;
  using Shared = BlockReducer<float, threads>;

  LogitWindow window;
  Values logits;  // [rows, stride]
  std::int64_t stride;
  SoftmaxPart* parts;  // [rows]

  std::int64_t blocks() const { return window.rows; }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& shared) const {
    const std::int64_t row = thread.block * stride;
    SoftmaxPart part = SoftmaxPart::none();
    for (int i = thread.index * pack_size; i < window.columns; i += threads * pack_size) {
      const int count = window.columns - i;
      const Pack pack = logits.load(row + i, count);
      float highest = part.max;
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) highest = j < count ? fmaxf(highest, pack.at[j]) : highest;
      part = part.under(highest, window.scale);
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) {
        if (j < count) part.add(pack.at[j], window.scale);
      }
    }
    part = part.under(shared.reduce(thread, part.max, Largest()), window.scale);
    part.sum = shared.reduce(thread, part.sum, Sum());
    part.weighted = shared.reduce(thread, part.weighted, Sum());
    if (thread.index > 0) return;
    const int target = window.target_of(static_cast<int>(thread.block));
    part.target = target < 0 ? 0 : logits.get(row + target);
    parts[thread.block] = part;
  }
};

struct SliceGradient : Elementwise<SliceGradient> {
  LogitWindow window;
  ScoreGradients scores;
  Values logits, dlogits;  // [rows, stride]; they may be the same
  std::int64_t stride;

  TROUPE_SIMT std::int64_t items() const { return window.rows * parts_of(window.columns, pack_size); }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t packs = parts_of(window.columns, pack_size);
    const int row = static_cast<int>(item / packs), column = static_cast<int>(item % packs) * pack_size;
    const int target = window.target_of(row) - column;
    const RowGradient gradient = scores.of(row, window.scale);
    Pack pack = logits.load(row * stride + column, window.columns - column);
    TROUPE_UNROLL
    for (int j = 0; j < pack_size; ++j) pack.at[j] = gradient.of(pack.at[j], j == target);
    dlogits.store(row * stride + column, pack, window.columns - column);
  }
};

/// Each lane takes a row, and each warp takes some of the parts. The order is fixed, so every shard gets the same bits.
struct MergeParts {
  static constexpr int threads = 256, warps = threads / warp_size;

  struct Shared {
    SoftmaxPart parts[warps][warp_size];
  };

  const SoftmaxPart* parts;  // [count, rows]
  std::int64_t count, rows;
  float scale;
  SoftmaxPart* whole;  // [rows], like the other two
  float *logprob, *entropy;

  std::int64_t blocks() const { return parts_of(rows, warp_size); }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& shared) const {
    const int warp = thread.index / warp_size, lane = thread.index % warp_size;
    const std::int64_t row = thread.block * warp_size + lane;
    SoftmaxPart part = SoftmaxPart::none();
    for (std::int64_t i = warp; i < count && row < rows; i += warps) part.merge(parts[i * rows + row], scale);
    shared.parts[warp][lane] = part;
    thread.sync();
    if (warp > 0 || row >= rows) return;
    for (int other = 1; other < warps; ++other) part.merge(shared.parts[other][lane], scale);
    whole[row] = part;
    logprob[row] = (part.target - part.max) * scale - logf(part.sum);
    entropy[row] = logf(part.sum) - part.weighted / part.sum;
  }
};

}  // namespace troupe::simt
