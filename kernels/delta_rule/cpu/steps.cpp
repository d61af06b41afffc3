#include <algorithm>
#include <cmath>
#include <vector>

#include <troupe/kernels/delta_rule/cpu/loops.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/delta_rule/cpu/steps.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/cpu/simd-inl.hpp>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

HWY_INLINE Vec filtered(const Taps& taps, const TapRows& inputs, std::size_t i, std::size_t n) {
  Vec sum = hn::Zero(tag);
  for (std::size_t tap = 0; tap < taps.count; ++tap) {
    if (inputs[tap] == nullptr) continue;
    sum = hn::MulAdd(load(inputs[tap] + i, n), load(taps.filter + tap * taps.filter_stride + i, n), sum);
  }
  return sum;
}

void convolve(const Taps& taps, const TapRows& inputs, float* out) {
  each_vector(taps.channels, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec sum = filtered(taps, inputs, i, n);
    store(hn::Mul(sum, sigmoid(sum)), out + i, n);
  });
}

void convolve_backward(const Taps& taps, const TapRows& inputs, const float* dout, const TapRows& dinputs,
                       float* dfilter) {
  each_vector(taps.channels, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec sum = filtered(taps, inputs, i, n), open = sigmoid(sum);
    const Vec dsum = hn::Mul(load(dout + i, n), hn::MulAdd(hn::Mul(sum, open), hn::Sub(splat(1), open), open));
    for (std::size_t tap = 0, at = i; tap < taps.count; ++tap, at += taps.filter_stride) {
      if (inputs[tap] == nullptr) continue;
      store(hn::MulAdd(dsum, load(taps.filter + at, n), load(dinputs[tap] + i, n)), dinputs[tap] + i, n);
      store(hn::MulAdd(dsum, load(inputs[tap] + i, n), load(dfilter + at, n)), dfilter + at, n);
    }
  });
}

/// Adds q'S to `read` and k'S to `stored`, for `Rows` rows of S. The matrix comes from memory, so it is read in order.
template <std::size_t Rows>
HWY_INLINE void read_rows(const float* matrix, std::size_t width, const float* q, const float* k, float* read,
                          float* stored) {
  each_vector(width, [&](std::size_t j, std::size_t n) HWY_ATTR {
    Vec by_query = load(read + j, n), by_key = load(stored + j, n);
    HWY_UNROLL(4)
    for (std::size_t i = 0; i < Rows; ++i) {
      const Vec row = load(matrix + i * width + j, n);
      by_query = hn::MulAdd(splat(q[i]), row, by_query);
      by_key = hn::MulAdd(splat(k[i]), row, by_key);
    }
    store(by_query, read + j, n);
    store(by_key, stored + j, n);
  });
}

void delta_steps(const DeltaHead& head) {
  const std::size_t depth = head.shape.key_dim, width = head.shape.value_dim;
  const float* from = head.from;
  if (from == nullptr) from = std::fill_n(head.to, depth * width, 0.0F) - depth * width;
  std::vector<float> change(width);
  for (std::size_t row = 0; row < head.rows; ++row, from = head.to) {
    const std::size_t at = row * head.shape.qkv_width(), gate = row * head.shape.value_heads;
    const float *q = head.input.queries + at, *k = head.input.keys + at, *v = head.input.values + at;
    float* out = head.output + row * head.shape.value_width();
    std::fill_n(out, width, 0.0F);
    std::ranges::fill(change, 0.0F);
    std::size_t i = 0;
    for (; i + 4 <= depth; i += 4) read_rows<4>(from + i * width, width, q + i, k + i, out, change.data());
    for (; i < depth; ++i) read_rows<1>(from + i * width, width, q + i, k + i, out, change.data());

    // The lengths of q and k are divided out of the sums. The new matrix is decay * S + k change'.
    const float q_scale = 1 / std::sqrt((dot(q, q, depth) + length_epsilon) * static_cast<float>(depth));
    const float k_scale = 1 / std::sqrt(dot(k, k, depth) + length_epsilon), overlap = dot(q, k, depth);
    const Vec decay = exp_flushed(splat(head.log_decay[gate]));
    each_vector(width, [&](std::size_t j, std::size_t n) HWY_ATTR {
      const Vec error = hn::NegMulAdd(hn::Mul(decay, splat(k_scale)), load(&change[j], n), load(v + j, n));
      const Vec own = hn::Mul(error, splat(head.beta[gate] * k_scale));
      store(own, &change[j], n);
      store(hn::Mul(hn::MulAdd(own, splat(overlap), hn::Mul(decay, load(out + j, n))), splat(q_scale)), out + j, n);
    });
    const float* changes = change.data();
    for (i = 0; i < depth; ++i) {
      const Vec key = splat(k[i]);
      const float* before = from + i * width;
      float* after = head.to + i * width;
      each_vector(width, [&](std::size_t j, std::size_t n) HWY_ATTR {
        store(hn::MulAdd(key, load(changes + j, n), hn::Mul(decay, load(before + j, n))), after + j, n);
      });
    }
  }
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(convolve);
void convolve(const Taps& taps, const TapRows& inputs, float* out) {
  HWY_DYNAMIC_DISPATCH(convolve)(taps, inputs, out);
}

HWY_EXPORT(convolve_backward);
void convolve_backward(const Taps& taps, const TapRows& inputs, const float* dout, const TapRows& dinputs,
                       float* dfilter) {
  HWY_DYNAMIC_DISPATCH(convolve_backward)(taps, inputs, dout, dinputs, dfilter);
}

HWY_EXPORT(delta_steps);
void delta_steps(const DeltaHead& head) { HWY_DYNAMIC_DISPATCH(delta_steps)(head); }

}  // namespace troupe::cpu
#endif
