#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>

namespace troupe::simt {

/// Each block norms one row.
struct RmsNorm {
  static constexpr int threads = 128;
  using Shared = BlockReducer<float, threads>;

  Values x, weight, y;  // [rows, width], [width], [rows, width]
  float* inverse_rms;   // [rows]
  std::int64_t rows, width;
  float epsilon;

  std::int64_t blocks() const { return rows; }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& shared) const {
    constexpr int stride = threads * pack_size;
    const std::int64_t row = thread.block * width, first = thread.index * std::int64_t{pack_size};
    float squares = 0;
    for (std::int64_t i = first; i < width; i += stride) {
      const Pack values = x.load(row + i, width - i);
      TROUPE_UNROLL
      for (const float value : values.at) squares += value * value;
    }
    const float scale = 1 / sqrtf(shared.reduce(thread, squares, Sum()) / static_cast<float>(width) + epsilon);
    if (thread.index == 0) inverse_rms[thread.block] = scale;
    for (std::int64_t i = first; i < width; i += stride) {
      Pack values = x.load(row + i, width - i);
      const Pack weights = weight.load(i, width - i);
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) values.at[j] = values.at[j] * scale * weights.at[j];
      y.store(row + i, values, width - i);
    }
  }
};

/// Each block takes every `sums`-th row, and adds to a row of `dweight` of its own: no atomics, so no varying order.
struct RmsNormBackward {
  static constexpr int threads = 128;
  using Shared = BlockReducer<float, threads>;

  Values dy, x, weight, dx;
  Values dweight;  // [sums, width], in float32, and 0 at first
  const float* inverse_rms;
  std::int64_t rows, width, sums;

  std::int64_t blocks() const { return sums; }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& shared) const {
    constexpr int stride = threads * pack_size;
    const std::int64_t own = thread.block * width, first = thread.index * std::int64_t{pack_size};
    for (std::int64_t row = thread.block; row < rows; row += sums) {
      const float scale = inverse_rms[row];
      float dot = 0;
      for (std::int64_t i = first; i < width; i += stride) {
        const Pack grad = dy.load(row * width + i, width - i), in = x.load(row * width + i, width - i);
        const Pack weights = weight.load(i, width - i);
        Pack sum = dweight.load(own + i, width - i);
        TROUPE_UNROLL
        for (int j = 0; j < pack_size; ++j) {
          const float term = grad.at[j] * in.at[j] * scale;
          sum.at[j] += term;
          dot += term * weights.at[j];
        }
        dweight.store(own + i, sum, width - i);
      }
      const float along_x = shared.reduce(thread, dot, Sum()) / static_cast<float>(width) * scale;
      for (std::int64_t i = first; i < width; i += stride) {
        Pack grad = dy.load(row * width + i, width - i);
        const Pack in = x.load(row * width + i, width - i), weights = weight.load(i, width - i);
        TROUPE_UNROLL
        for (int j = 0; j < pack_size; ++j) grad.at[j] = (grad.at[j] * weights.at[j] - in.at[j] * along_x) * scale;
        dx.store(row * width + i, grad, width - i);
      }
    }
  }
};

/// Writes `y`. Given `dy`, it writes the gradient of `gate_up` instead.
struct Swiglu : Elementwise<Swiglu> {
  Values gate_up, dgate_up;  // [rows, 2 * width]
  Values y, dy;              // [rows, width]
  std::int64_t rows, width;

  TROUPE_SIMT std::int64_t items() const { return rows * parts_of(width, pack_size); }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t packs = parts_of(width, pack_size), row = item / packs, column = item % packs * pack_size;
    const std::int64_t in = 2 * row * width + column, out = row * width + column, count = width - column;
    Pack gate = gate_up.load(in, count), up = gate_up.load(in + width, count);
    if (dy.data == nullptr) {
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) up.at[j] *= gate.at[j] * sigmoid(gate.at[j]);
      return y.store(out, up, count);
    }
    const Pack grad = dy.load(out, count);
    TROUPE_UNROLL
    for (int j = 0; j < pack_size; ++j) {
      const float open = sigmoid(gate.at[j]), silu = gate.at[j] * open;
      gate.at[j] = grad.at[j] * up.at[j] * (open + silu * (1 - open));
      up.at[j] = grad.at[j] * silu;
    }
    dgate_up.store(in, gate, count);
    dgate_up.store(in + width, up, count);
  }

  static TROUPE_SIMT float sigmoid(float x) { return 1 / (1 + fast_exp(-x)); }
};

/// Turns the first `rotated` heads of each row, and copies the others. It writes only the first 2 * `half`
/// dimensions of a head.
struct Rotate : Elementwise<Rotate> {
  Values x, y;      // [rows, heads, head_dim]
  Values cos, sin;  // [rows, half]
  std::int64_t rows, heads, rotated, head_dim, half;
  float direction;

  TROUPE_SIMT std::int64_t items() const { return rows * heads * parts_of(half, pack_size); }

  TROUPE_SIMT void work(std::int64_t item) const {
    const std::int64_t packs = parts_of(half, pack_size), head = item / packs, column = item % packs * pack_size;
    const std::int64_t place = head * head_dim + column, angle = head / heads * half + column, count = half - column;
    Pack first = x.load(place, count), second = x.load(place + half, count);
    if (head % heads < rotated) {
      const Pack c = cos.load(angle, count), s = sin.load(angle, count);
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) {
        const float a = first.at[j], b = second.at[j], turn = s.at[j] * direction;
        first.at[j] = a * c.at[j] - b * turn;
        second.at[j] = b * c.at[j] + a * turn;
      }
    }
    y.store(place, first, count);
    y.store(place + half, second, count);
  }
};

}  // namespace troupe::simt
