#include <algorithm>
#include <cmath>
#include <vector>

#include <troupe/kernels/delta_rule/cpu/loops.hpp>
#include <troupe/kernels/matmul/cpu/loops.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/delta_rule/cpu/chunk.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/cpu/simd-inl.hpp>
// clang-format on

// With a row of Q, K and V per token, S the matrix before the chunk, and D[i][j] the decay from token j to token i:
//
//   W[i] = V[i] - decay(start to i) (K S)[i] - sum over j < i of D[i][j] (K K')[i][j] U[j];   U[i] = beta[i] W[i]
//   output = decay(start to i) (Q S) + (D * Q K') U
//   S after = decay(start to end) S + (decay(i to end) K)' U
//
// This is the WY form of Yang et al., "Gated Delta Networks" (2024). U[i] is what token i writes under its key.
HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

/// A matrix whose rows are contiguous, or the transpose of one.
struct Block {
  float* operator[](std::size_t row) const { return data + row * row_stride; }
  Block t() const { return {data, columns, rows, column_stride, row_stride}; }

  float* data;
  std::size_t rows, columns, row_stride, column_stride = 1;
};

void multiply(const Block& out, const Block& left, const Block& right, bool accumulate = false) {
  cpu::matmul({{left.data, left.row_stride, left.column_stride},
               {right.data, right.row_stride, right.column_stride},
               out.data,
               out.row_stride,
               left.rows,
               left.columns,
               right.columns,
               accumulate});
}

/// Computes out = factor * x. `out` and `x` may be the same memory.
HWY_INLINE void scale(float* out, float factor, const float* x, std::size_t size) {
  each_vector(
      size, [&](std::size_t i, std::size_t n) HWY_ATTR { store(hn::Mul(splat(factor), load(x + i, n)), out + i, n); });
}

/// out += factor * x
HWY_INLINE void add_scaled(float* out, float factor, const float* x, std::size_t size) {
  each_vector(size, [&](std::size_t i, std::size_t n)
                        HWY_ATTR { store(hn::MulAdd(splat(factor), load(x + i, n), load(out + i, n)), out + i, n); });
}

/// Does one step of a triangular solve: out -= weights[row][j] * solved[j], for each j in [first, end).
HWY_INLINE void eliminate(float* out, const Block& weights, std::size_t row, const Block& solved, std::size_t first,
                          std::size_t end) {
  each_vector(solved.columns, [&](std::size_t i, std::size_t n) HWY_ATTR {
    Vec rest = load(out + i, n);
    for (std::size_t j = first; j < end; ++j)
      rest = hn::NegMulAdd(splat(weights[row][j * weights.column_stride]), load(solved[j] + i, n), rest);
    store(rest, out + i, n);
  });
}

/// Replaces logarithms by their decays. Those under 1e-13 become 0, so that no product of two is denormal.
HWY_INLINE void exponentiate(float* logs, std::size_t size) {
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec x = load(logs + i, n);
    store(hn::IfThenZeroElse(hn::Lt(x, splat(-30)), exp_flushed(x)), logs + i, n);
  });
}

/// The constructor computes U, which both directions start from.
class SolvedChunk {
 public:
  explicit SolvedChunk(const DeltaHead& head)
      : head_(head), rows_(head.rows), depth_(head.shape.key_dim), width_(head.shape.value_dim) {
    normalize(head.input.queries, 1 / std::sqrt(static_cast<float>(depth_)), q_, q_scales_);
    normalize(head.input.keys, 1, k_, k_scales_);
    set_decays();
    multiply(qk_, q_, k_.t());
    multiply(kk_, k_, k_.t());
    apply_decays(qk_, /*diagonal=*/true);
    apply_decays(kk_, /*diagonal=*/false);
    if (head.from != nullptr) multiply(ks_, k_, matrix(head.from));
    for (std::size_t i = 0; i < rows_; ++i) {
      std::copy_n(head.input.values + i * head.shape.qkv_width(), width_, w_[i]);
      if (head.from != nullptr) add_scaled(w_[i], -from_start_[i], ks_[i], width_);
      eliminate(w_[i], kk_, i, u_, 0, i);
      scale(u_[i], beta(i), w_[i], width_);
    }
  }

  void forward() {
    if (head_.from != nullptr) multiply(output(), scaled(q_, from_start_), matrix(head_.from));
    multiply(output(), qk_, u_, head_.from != nullptr);
    if (head_.to == nullptr) return;
    if (head_.from != nullptr) scale(head_.to, from_start_[rows_ - 1], head_.from, depth_ * width_);
    multiply(matrix(head_.to), scaled(k_, to_end_).t(), u_, head_.from != nullptr);
  }

  void backward(const DeltaGradients& gradients) {
    const std::size_t gates = head_.shape.value_heads;
    const Block dv{gradients.input.values, rows_, width_, static_cast<std::size_t>(head_.shape.qkv_width())};
    // It starts as the gradient of U. The solve runs backwards, and leaves that of W, which is that of V too.
    multiply(dv, qk_.t(), output());
    if (gradients.to != nullptr) multiply(dv, scaled(k_, to_end_), matrix(gradients.to), true);
    for (std::size_t i = rows_; i-- > 0;) {
      eliminate(dv[i], kk_.t(), i, dv, i + 1, rows_);
      gradients.beta[i * gates] = dot(dv[i], w_[i], width_);
      scale(dv[i], beta(i), dv[i], width_);
    }
    const Block dq = block(depth_), dk = block(depth_);
    within_chunk_backward(dv, dq, dk);
    if (gradients.to != nullptr) to_end_backward(gradients, dk);
    if (head_.from != nullptr) from_start_backward(gradients, dv, dq, dk);
    double later = 0;
    for (std::size_t i = rows_; i-- > 0;) gradients.log_decay[i * gates] = static_cast<float>(later += dlog_sums_[i]);
    normalize_backward(q_, static_cast<float>(depth_), q_scales_, dq, gradients.input.queries);
    normalize_backward(k_, 1, k_scales_, dk, gradients.input.keys);
  }

 private:
  using PerRow = std::array<float, DeltaShape::chunk_rows>;

  /// Returns a row per token. The memory stays with the thread, since a fresh block would cost page faults.
  Block block(std::size_t columns) {
    thread_local std::vector<std::vector<float>> pool;
    if (blocks_ == pool.size()) pool.emplace_back();
    std::vector<float>& memory = pool[blocks_++];
    if (memory.size() < rows_ * columns) memory.resize(rows_ * columns);
    return {memory.data(), rows_, columns, columns};
  }

  Block matrix(const float* data) const { return {const_cast<float*>(data), depth_, width_, width_}; }
  Block output() const { return {head_.output, rows_, width_, static_cast<std::size_t>(head_.shape.value_width())}; }
  float beta(std::size_t row) const { return head_.beta[row * head_.shape.value_heads]; }

  Block scaled(const Block& x, const PerRow& factors, float sign = 1) {
    const Block result = block(x.columns);
    for (std::size_t i = 0; i < rows_; ++i) scale(result[i], sign * factors[i], x[i], x.columns);
    return result;
  }

  void normalize(const float* x, float length, const Block& out, PerRow& scales) const {
    for (std::size_t i = 0; i < rows_; ++i, x += head_.shape.qkv_width()) {
      scales[i] = length / std::sqrt(dot(x, x, depth_) + length_epsilon);
      scale(out[i], scales[i], x, depth_);
    }
  }

  /// `inverse_square` is 1 over the squared length that the rows of `normal` were given.
  void normalize_backward(const Block& normal, float inverse_square, const PerRow& scales, const Block& dnormal,
                          float* dx) const {
    for (std::size_t i = 0; i < rows_; ++i, dx += head_.shape.qkv_width()) {
      add_scaled(dx, scales[i], dnormal[i], depth_);
      add_scaled(dx, -scales[i] * inverse_square * dot(normal[i], dnormal[i], depth_), normal[i], depth_);
    }
  }

  void set_decays() {
    // These sums reach the thousands, where the difference of two floats would be off by 1e-4.
    std::array<double, DeltaShape::chunk_rows> sums{};
    double sum = 0;
    for (std::size_t i = 0; i < rows_; ++i) {
      sums[i] = sum += head_.log_decay[i * head_.shape.value_heads];
      from_start_[i] = static_cast<float>(sum);
      for (std::size_t j = 0; j <= i; ++j) decays_[i][j] = static_cast<float>(sum - sums[j]);
      exponentiate(decays_[i], i + 1);
    }
    exponentiate(from_start_.data(), rows_);
    std::copy_n(decays_[rows_ - 1], rows_, to_end_.begin());
  }

  /// Multiplies the lower triangle by D, and zeroes the rest.
  void apply_decays(const Block& pairs, bool diagonal) const {
    for (std::size_t i = 0; i < rows_; ++i) {
      const std::size_t seen = diagonal ? i + 1 : i;
      for (std::size_t j = 0; j < seen; ++j) pairs[i][j] *= decays_[i][j];
      std::fill(pairs[i] + seen, pairs[i] + rows_, 0.0F);
    }
  }

  /// Writes the terms that come through Q K' and K K'.
  void within_chunk_backward(const Block& dv, const Block& dq, const Block& dk) {
    const Block dqk = block(rows_), dkk = block(rows_);
    multiply(dqk, output(), u_.t());
    multiply(dkk, dv, u_.t());
    for (std::size_t i = 0; i < rows_; ++i) {
      scale(dkk[i], -1, dkk[i], i);
      for (std::size_t j = 0; j < i; ++j) dlog_sums_[j] -= dqk[i][j] * qk_[i][j] + dkk[i][j] * kk_[i][j];
      dlog_sums_[i] += dot(dqk[i], qk_[i], i) + dot(dkk[i], kk_[i], i);
    }
    apply_decays(dqk, /*diagonal=*/true);
    apply_decays(dkk, /*diagonal=*/false);
    for (std::size_t i = 0; i < rows_; ++i) {
      for (std::size_t j = 0; j < i; ++j) dkk[j][i] = dkk[i][j];
    }
    multiply(dq, dqk, k_);
    multiply(dk, dqk.t(), q_);
    multiply(dk, dkk, k_, true);
  }

  /// Adds the terms that come through the matrix after the chunk.
  void to_end_backward(const DeltaGradients& gradients, const Block& dk) {
    const Block dwritten = block(depth_);
    multiply(dwritten, u_, matrix(gradients.to).t());
    const std::size_t last = rows_ - 1;
    for (std::size_t i = 0; i < rows_; ++i) add_scaled(dk[i], to_end_[i], dwritten[i], depth_);
    for (std::size_t i = 0; i < last; ++i) {
      const float term = to_end_[i] * dot(dwritten[i], k_[i], depth_);
      dlog_sums_[i] -= term;
      dlog_sums_[last] += term;
    }
    if (head_.from == nullptr) return;
    dlog_sums_[last] += from_start_[last] * dot(gradients.to, head_.from, depth_ * width_);
    add_scaled(gradients.from, from_start_[last], gradients.to, depth_ * width_);
  }

  /// Adds the terms that come through Q S and K S.
  void from_start_backward(const DeltaGradients& gradients, const Block& dv, const Block& dq, const Block& dk) {
    const Block dqs = scaled(output(), from_start_), dks = scaled(dv, from_start_, -1), dread = block(depth_);
    multiply(dread, dqs, matrix(head_.from).t());
    multiply(dk, dks, matrix(head_.from).t(), true);
    for (std::size_t i = 0; i < rows_; ++i) {
      add_scaled(dq[i], 1, dread[i], depth_);
      dlog_sums_[i] += dot(dread[i], q_[i], depth_) + dot(dks[i], ks_[i], width_);
    }
    multiply(matrix(gradients.from), q_.t(), dqs, true);
    multiply(matrix(gradients.from), k_.t(), dks, true);
  }

  const DeltaHead& head_;
  std::size_t rows_, depth_, width_, blocks_ = 0;
  Block q_ = block(depth_), k_ = block(depth_), ks_ = block(width_), w_ = block(width_), u_ = block(width_);
  Block decays_ = block(rows_), qk_ = block(rows_), kk_ = block(rows_);
  PerRow q_scales_{}, k_scales_{}, from_start_{}, to_end_{};
  /// This is the gradient of the sum of the log-decays up to each token.
  PerRow dlog_sums_{};
};

void delta_chunk(const DeltaHead& head) { SolvedChunk(head).forward(); }

void delta_chunk_backward(const DeltaHead& head, const DeltaGradients& gradients) {
  SolvedChunk(head).backward(gradients);
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(delta_chunk);
void delta_chunk(const DeltaHead& head) { HWY_DYNAMIC_DISPATCH(delta_chunk)(head); }

HWY_EXPORT(delta_chunk_backward);
void delta_chunk_backward(const DeltaHead& head, const DeltaGradients& gradients) {
  HWY_DYNAMIC_DISPATCH(delta_chunk_backward)(head, gradients);
}

}  // namespace troupe::cpu
#endif
