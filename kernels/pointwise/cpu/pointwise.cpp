#include <algorithm>
#include <cmath>

#include <troupe/kernels/pointwise/cpu/loops.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/pointwise/cpu/pointwise.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/cpu/simd-inl.hpp>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

double sum_of_squares(const float* x, std::size_t size) {
  // Short fp32 sums go into a double, since one fp32 sum over millions of terms loses the small ones.
  constexpr std::size_t block = 4096;
  double total = 0;
  for (std::size_t begin = 0; begin < size; begin += block) {
    Vec sum = hn::Zero(tag);
    each_vector(std::min(block, size - begin), [&](std::size_t i, std::size_t n) HWY_ATTR {
      const Vec value = load(x + begin + i, n);
      sum = hn::MulAdd(value, value, sum);
    });
    total += hn::ReduceSum(tag, sum);
  }
  return total;
}

float rms_norm(const float* x, const float* weight, float epsilon, std::size_t size, float* out) {
  const auto inverse_rms =
      static_cast<float>(1 / std::sqrt(sum_of_squares(x, size) / static_cast<double>(size) + epsilon));
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    store(hn::Mul(hn::Mul(load(x + i, n), splat(inverse_rms)), load(weight + i, n)), out + i, n);
  });
  return inverse_rms;
}

void rms_norm_backward(const float* dy, const float* x, const float* weight, float inverse_rms, std::size_t size,
                       float* dx, float* dweight) {
  const Vec scale = splat(inverse_rms);
  Vec dot = hn::Zero(tag);
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec term = hn::Mul(load(dy + i, n), hn::Mul(load(x + i, n), scale));
    store(hn::Add(load(dweight + i, n), term), dweight + i, n);
    dot = hn::MulAdd(term, load(weight + i, n), dot);
  });
  const Vec along_x = splat(hn::ReduceSum(tag, dot) / static_cast<float>(size) * inverse_rms);
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec direct = hn::Mul(load(dy + i, n), load(weight + i, n));
    store(hn::Mul(hn::NegMulAdd(load(x + i, n), along_x, direct), scale), dx + i, n);
  });
}

void swiglu(const float* gate_up, std::size_t size, float* out) {
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec gate = load(gate_up + i, n);
    store(hn::Mul(hn::Mul(gate, sigmoid(gate)), load(gate_up + size + i, n)), out + i, n);
  });
}

void swiglu_backward(const float* dy, const float* gate_up, std::size_t size, float* dgate_up) {
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec gate = load(gate_up + i, n), grad = load(dy + i, n);
    const Vec open = sigmoid(gate);
    const Vec silu = hn::Mul(gate, open);
    const Vec slope = hn::MulAdd(silu, hn::Sub(splat(1), open), open);
    store(hn::Mul(hn::Mul(grad, load(gate_up + size + i, n)), slope), dgate_up + i, n);
    store(hn::Mul(grad, silu), dgate_up + size + i, n);
  });
}

/// It serves the functions that few values go through.
template <class Function>
HWY_INLINE Vec by_lane(Vec x, const Function& function) {
  float values[lanes];
  store(x, values);
  for (float& value : values) value = function(value);
  return load(values);
}

/// Returns the activation's value, and sets `slope` to its derivative.
HWY_INLINE Vec activated(Activation activation, Vec x, Vec& slope) {
  constexpr float root_half = std::numbers::sqrt2_v<float> / 2, density = root_half * std::numbers::inv_sqrtpi_v<float>;
  if (activation == Activation::softplus) {
    slope = sigmoid(x);
    return by_lane(x, [](float one) { return std::max(one, 0.0F) + std::log1p(std::exp(-std::abs(one))); });
  }
  if (activation == Activation::gelu) {
    const Vec open = by_lane(x, [](float one) { return std::erfc(-one * root_half) / 2; });
    slope = hn::MulAdd(hn::Mul(x, splat(density)), exp_flushed(hn::Mul(hn::Mul(x, x), splat(-0.5F))), open);
    return hn::Mul(x, open);
  }
  // GELU's approximation is x * sigmoid(a x + b x^3), since (1 + tanh(u)) / 2 is sigmoid(2 u). For SiLU, a is 1 and b
  // is 0.
  const Vec a = splat(activation == Activation::gelu_tanh ? 4 * density : 1);
  const Vec bx2 = hn::Mul(hn::Mul(x, splat(activation == Activation::gelu_tanh ? 4 * density * 0.044715F : 0)), x);
  const Vec open = sigmoid(hn::Mul(x, hn::Add(a, bx2)));
  slope = hn::Mul(open, hn::Sub(splat(1), open));
  if (activation == Activation::sigmoid) return open;
  slope = hn::MulAdd(hn::Mul(x, slope), hn::MulAdd(splat(3), bx2, a), open);
  return hn::Mul(x, open);
}

void activate(const Activated& row, float* out) {
  each_vector(row.size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    Vec slope;
    const Vec value = activated(row.activation, load(row.x + i, n), slope);
    store(row.factor == nullptr ? value : hn::Mul(value, load(row.factor + i, n)), out + i, n);
  });
}

void activate_backward(const Activated& row, const float* dy, float* dx, float* dfactor) {
  each_vector(row.size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    Vec slope;
    const Vec value = activated(row.activation, load(row.x + i, n), slope), grad = load(dy + i, n);
    if (row.factor != nullptr) {
      store(hn::Mul(grad, value), dfactor + i, n);
      slope = hn::Mul(slope, load(row.factor + i, n));
    }
    store(hn::Mul(grad, slope), dx + i, n);
  });
}

void rotate(const float* x, const float* cos, const float* sin, float direction, std::size_t half, float* out) {
  each_vector(half, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const Vec c = load(cos + i, n), s = hn::Mul(load(sin + i, n), splat(direction));
    const Vec first = load(x + i, n), second = load(x + half + i, n);
    store(hn::NegMulAdd(second, s, hn::Mul(first, c)), out + i, n);
    store(hn::MulAdd(first, s, hn::Mul(second, c)), out + half + i, n);
  });
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(sum_of_squares);
double sum_of_squares(const float* x, std::size_t size) { return HWY_DYNAMIC_DISPATCH(sum_of_squares)(x, size); }

HWY_EXPORT(rms_norm);
float rms_norm(const float* x, const float* weight, float epsilon, std::size_t size, float* out) {
  return HWY_DYNAMIC_DISPATCH(rms_norm)(x, weight, epsilon, size, out);
}

HWY_EXPORT(rms_norm_backward);
void rms_norm_backward(const float* dy, const float* x, const float* weight, float inverse_rms, std::size_t size,
                       float* dx, float* dweight) {
  HWY_DYNAMIC_DISPATCH(rms_norm_backward)(dy, x, weight, inverse_rms, size, dx, dweight);
}

HWY_EXPORT(swiglu);
void swiglu(const float* gate_up, std::size_t size, float* out) { HWY_DYNAMIC_DISPATCH(swiglu)(gate_up, size, out); }

HWY_EXPORT(swiglu_backward);
void swiglu_backward(const float* dy, const float* gate_up, std::size_t size, float* dgate_up) {
  HWY_DYNAMIC_DISPATCH(swiglu_backward)(dy, gate_up, size, dgate_up);
}

HWY_EXPORT(activate);
void activate(const Activated& row, float* out) { HWY_DYNAMIC_DISPATCH(activate)(row, out); }

HWY_EXPORT(activate_backward);
void activate_backward(const Activated& row, const float* dy, float* dx, float* dfactor) {
  HWY_DYNAMIC_DISPATCH(activate_backward)(row, dy, dx, dfactor);
}

HWY_EXPORT(rotate);
void rotate(const float* x, const float* cos, const float* sin, float direction, std::size_t half, float* out) {
  HWY_DYNAMIC_DISPATCH(rotate)(x, cos, sin, direction, half, out);
}

}  // namespace troupe::cpu
#endif
