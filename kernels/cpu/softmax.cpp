#include <limits>

#include <troupe/kernels/cpu/softmax.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/cpu/softmax.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/cpu/simd-inl.hpp>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

float maximum(const float* x, std::size_t size) {
  Vec best = splat(-std::numeric_limits<float>::infinity());
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    best = hn::Max(best, n == lanes ? load(x + i) : hn::LoadNOr(best, tag, x + i, n));
  });
  return hn::ReduceMax(tag, best);
}

/// Calls body(offset, count, s, exp(s)). Both are 0 in the lanes past the end, so those add nothing to a sum.
template <class Body>
HWY_INLINE void each_exp(const float* logits, std::size_t size, float max, float scale, const Body& body) {
  each_vector(size, [&](std::size_t i, std::size_t n) HWY_ATTR {
    const auto inside = hn::FirstN(tag, n);
    const Vec shifted = hn::IfThenElseZero(inside, hn::Mul(hn::Sub(load(logits + i, n), splat(max)), splat(scale)));
    body(i, n, shifted, hn::IfThenElseZero(inside, exp_flushed(shifted)));
  });
}

ExpSums exp_sums(const float* logits, std::size_t size, float max, float scale) {
  Vec plain = hn::Zero(tag), weighted = hn::Zero(tag);
  each_exp(logits, size, max, scale, [&](std::size_t, std::size_t, Vec shifted, Vec exp) HWY_ATTR {
    plain = hn::Add(plain, exp);
    weighted = hn::MulAdd(shifted, exp, weighted);
  });
  return {hn::ReduceSum(tag, plain), hn::ReduceSum(tag, weighted)};
}

float exp_shifted(const float* logits, std::size_t size, float max, float scale, float* out) {
  Vec sum = hn::Zero(tag);
  each_exp(logits, size, max, scale, [&](std::size_t i, std::size_t n, Vec, Vec exp) HWY_ATTR {
    sum = hn::Add(sum, exp);
    store(exp, out + i, n);
  });
  return hn::ReduceSum(tag, sum);
}

void exp_affine(float* logits, std::size_t size, float max, float scale, float constant, float slope) {
  each_exp(logits, size, max, scale, [&](std::size_t i, std::size_t n, Vec shifted, Vec exp) HWY_ATTR {
    store(hn::Mul(exp, hn::MulAdd(shifted, splat(slope), splat(constant))), logits + i, n);
  });
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(maximum);
float maximum(const float* x, std::size_t size) { return HWY_DYNAMIC_DISPATCH(maximum)(x, size); }

HWY_EXPORT(exp_sums);
ExpSums exp_sums(const float* logits, std::size_t size, float max, float scale) {
  return HWY_DYNAMIC_DISPATCH(exp_sums)(logits, size, max, scale);
}

HWY_EXPORT(exp_shifted);
float exp_shifted(const float* logits, std::size_t size, float max, float scale, float* out) {
  return HWY_DYNAMIC_DISPATCH(exp_shifted)(logits, size, max, scale, out);
}

HWY_EXPORT(exp_affine);
void exp_affine(float* logits, std::size_t size, float max, float scale, float constant, float slope) {
  HWY_DYNAMIC_DISPATCH(exp_affine)(logits, size, max, scale, constant, slope);
}

}  // namespace troupe::cpu
#endif
