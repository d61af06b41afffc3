// These helpers are compiled once per SIMD target, so the file has Highway's toggling guard.
#if defined(TROUPE_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TROUPE_SIMD_INL
#undef TROUPE_SIMD_INL
#else
#define TROUPE_SIMD_INL
#endif

#include <numbers>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Vec = hn::Vec<hn::ScalableTag<float>>;
inline constexpr hn::ScalableTag<float> tag;
inline constexpr std::size_t lanes = hn::MaxLanes(tag);

HWY_INLINE Vec splat(float value) { return hn::Set(tag, value); }

/// Lanes past `count` read as 0.
HWY_INLINE Vec load(const float* from, std::size_t count = lanes) {
  return count == lanes ? hn::LoadU(tag, from) : hn::LoadN(tag, from, count);
}

HWY_INLINE void store(Vec value, float* to, std::size_t count = lanes) {
  if (count == lanes) {
    hn::StoreU(value, tag, to);
  } else {
    hn::StoreN(value, tag, to, count);
  }
}

/// Widens bfloat16, float16 or int8.
template <class Narrow>
HWY_INLINE Vec load(const Narrow* from, std::size_t count = lanes) {
  using Bits = hwy::SignedFromSize<sizeof(Narrow)>;
  const hn::Rebind<Bits, decltype(tag)> bits;
  const auto* at = reinterpret_cast<const Bits*>(from);
  const auto loaded = count == lanes ? hn::LoadU(bits, at) : hn::LoadN(bits, at, count);
  if constexpr (sizeof(Narrow) == 1) {
    return hn::ConvertTo(tag, hn::PromoteTo(hn::RebindToSigned<decltype(tag)>(), loaded));
  } else {
    return hn::PromoteTo(tag, hn::BitCast(hn::Rebind<Narrow, decltype(tag)>(), loaded));
  }
}

/// Rounds to the nearest.
template <class Narrow>
HWY_INLINE void store(Vec value, Narrow* to, std::size_t count = lanes) {
  using Bits = hwy::SignedFromSize<sizeof(Narrow)>;
  const hn::Rebind<Bits, decltype(tag)> bits;
  hn::Vec<decltype(bits)> rounded;
  if constexpr (sizeof(Narrow) == 1) {
    rounded = hn::DemoteTo(bits, hn::NearestInt(value));
  } else {
    rounded = hn::BitCast(bits, hn::DemoteTo(hn::Rebind<Narrow, decltype(tag)>(), value));
  }
  if (count == lanes) return hn::StoreU(rounded, bits, reinterpret_cast<Bits*>(to));
  hn::StoreN(rounded, bits, reinterpret_cast<Bits*>(to), count);
}

/// Calls body(offset, count) for whole vectors, then once for the rest.
template <class Body>
HWY_INLINE void each_vector(std::size_t size, const Body& body) {
  std::size_t i = 0;
  for (; i + lanes <= size; i += lanes) body(i, lanes);
  if (i < size) body(i, size - i);
}

/// Calls body(first, count) for parts of `size` that are at most `limit`, and as even as can be: a last tile of one row
/// would leave the FMA units waiting.
template <class Body>
HWY_INLINE void each_part(std::size_t size, std::size_t limit, const Body& body) {
  const std::size_t parts = hwy::DivCeil(size, limit);
  for (std::size_t part = 0, first = 0; part < parts; ++part) {
    const std::size_t count = size / parts + (part < size % parts ? 1 : 0);
    body(first, count);
    first += count;
  }
}

/// Returns exp(x) for x <= 0. Results under 1e-26 become 0: scaled once more they would be denormal, which is 100 times
/// slower. Highway's Exp takes twice as long for its wider range, and turns NaN into a number, which would hide damaged
/// weights.
HWY_INLINE Vec exp_flushed(Vec x) {
  const auto tiny = hn::Lt(x, splat(-60));
  x = hn::IfThenZeroElse(tiny, x);
  // x = n ln 2 + rest. Adding `rounder` leaves n, biased like a float's exponent, in the lowest bits.
  const Vec rounder = splat(0x1.8p23F + 127), rounded = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const Vec n = hn::Sub(rounded, rounder);
  // The first part of ln 2 is so short that its product is exact.
  // NOLINTNEXTLINE(modernize-use-std-numbers)
  constexpr float ln2_high = 0x1.62ep-1F, ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
  const Vec rest = hn::NegMulAdd(n, splat(ln2_low), hn::NegMulAdd(n, splat(ln2_high), x));
  Vec series = splat(1.0F / 5040);
  for (const float factorial : {720.0F, 120.0F, 24.0F, 6.0F, 2.0F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, rest, splat(1 / factorial));
  }
  const Vec power = hn::BitCast(tag, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<decltype(tag)>(), rounded)));
  return hn::IfThenZeroElse(tiny, hn::Mul(series, power));
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp_flushed(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(tag)), small, splat(1)), hn::Add(splat(1), small));
}

HWY_INLINE float dot(const float* a, const float* b, std::size_t size) {
  Vec sum = hn::Zero(tag);
  each_vector(size,
              [&](std::size_t i, std::size_t n) HWY_ATTR { sum = hn::MulAdd(load(a + i, n), load(b + i, n), sum); });
  return hn::ReduceSum(tag, sum);
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
