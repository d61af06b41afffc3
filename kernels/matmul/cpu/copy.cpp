#include <cstring>

#include <hwy/cache_control.h>

#include <troupe/kernels/matmul/cpu/loops.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/matmul/cpu/copy.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/matmul/cpu/tile-inl.hpp>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace troupe::cpu::HWY_NAMESPACE {

// The processor's own prefetcher stops at each page, and does little for stores.
constexpr std::size_t line_bytes = 64, bytes_ahead = 4096;

HWY_INLINE void fetch(const void* address, std::size_t offset) {
  __builtin_prefetch(static_cast<const char*>(address) + offset, /*rw=*/0, /*locality=*/2);
}

void copy_cold(const std::byte* from, std::size_t size, std::byte* to) {
  std::size_t i = 0;
  for (; i + line_bytes <= size; i += line_bytes) {
    fetch(from + i, bytes_ahead);
    fetch(to + i, bytes_ahead);
    for (std::size_t at = i; at < i + line_bytes; at += sizeof(Vec)) {
      store(load(reinterpret_cast<const float*>(from + at)), reinterpret_cast<float*>(to + at));
    }
  }
  std::memcpy(to + i, from + i, size - i);
}

void copy_away(const std::byte* from, std::size_t size, std::byte* to) {
  std::size_t i = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % line_bytes);
  std::memcpy(to, from, i);
  for (; i + sizeof(Vec) <= size; i += sizeof(Vec))
    hn::Stream(load(reinterpret_cast<const float*>(from + i)), tag, reinterpret_cast<float*>(to + i));
  std::memcpy(to + i, from + i, size - i);
  hwy::FlushStream();
}

template <class Given, class Weight>
void pack_into(const Given* from, std::size_t rows, std::size_t depth, Weight* panel) {
  if (depth == 1) {
    return each_vector(rows, [&](std::size_t i, std::size_t n) HWY_ATTR { store(load(from + i, n), panel + i, n); });
  }
  for (std::size_t column = 0; column < depth; column += lanes) {
    Weight* to = panel + column * panel_width;
    for (std::size_t i = 0; i < panel_width * lanes * sizeof(Weight); i += line_bytes) fetch(to, bytes_ahead + i);
    transpose(from + column, depth, rows, std::min(lanes, depth - column), to, panel_width);
  }
}

void pack_rows(const void* from, bool is_float, std::size_t rows, std::size_t depth, Stored type, void* panel) {
  as_stored(type, panel, [&]<class Weight>(const Weight*) HWY_ATTR {
    if (is_float) return pack_into(static_cast<const float*>(from), rows, depth, static_cast<Weight*>(panel));
    pack_into(static_cast<const Weight*>(from), rows, depth, static_cast<Weight*>(panel));
  });
}

template <class Weight, class Wanted>
void unpack_into(const Weight* panel, std::size_t rows, std::size_t depth, Wanted* to) {
  if (depth == 1) {
    return each_vector(rows, [&](std::size_t i, std::size_t n) HWY_ATTR { store(load(panel + i, n), to + i, n); });
  }
  for (std::size_t column = 0; column < depth; column += lanes) {
    const Weight* from = panel + column * panel_width;
    for (std::size_t i = 0; i < panel_width * lanes * sizeof(Weight); i += line_bytes) fetch(from, bytes_ahead + i);
    transpose(from, panel_width, std::min(lanes, depth - column), rows, to + column, depth);
  }
}

void unpack_rows(Stored type, const void* panel, std::size_t rows, std::size_t depth, void* to, bool is_float) {
  as_stored(type, panel, [&]<class Weight>(const Weight* from) HWY_ATTR {
    if (is_float) return unpack_into(from, rows, depth, static_cast<float*>(to));
    unpack_into(from, rows, depth, static_cast<Weight*>(to));
  });
}

/// Quantizes one vector of outputs, over the rows that share a scale. The largest weight of each becomes 127.
template <class Weight>
void quantize(const Weight* from, std::size_t rows, std::int8_t* to, float* scales) {
  Vec largest = hn::Zero(tag), damage = hn::Zero(tag);
  for (std::size_t at = 0; at < rows * panel_width; at += panel_width) {
    fetch(from + at, scale_depth * panel_width * sizeof(Weight));
    largest = hn::Max(largest, hn::Abs(load(from + at)));
    // A weight that is not finite makes its scale NaN, where rounding would hide it.
    damage = hn::MulAdd(load(from + at), hn::Zero(tag), damage);
  }
  store(hn::Add(hn::Div(largest, splat(127)), damage), scales);
  const Vec factor = hn::Div(splat(127), hn::Max(largest, splat(1e-30F)));
  for (std::size_t at = 0; at < rows * panel_width; at += panel_width) store(hn::Mul(load(from + at), factor), to + at);
}

void quantize_panel(Stored type, const void* panel, std::size_t depth, void* to) {
  auto* bytes = static_cast<std::int8_t*>(to);
  auto* scales = reinterpret_cast<float*>(bytes + depth * panel_width);
  as_stored(type, panel, [&](const auto* from) HWY_ATTR {
    for (std::size_t row = 0; row < depth; row += scale_depth) {
      for (std::size_t at = row * panel_width; at < (row + 1) * panel_width; at += lanes, scales += lanes) {
        quantize(from + at, std::min(scale_depth, depth - row), bytes + at, scales);
      }
    }
  });
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(copy_cold);
void copy_cold(const std::byte* from, std::size_t size, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(copy_cold)(from, size, to);
}

HWY_EXPORT(copy_away);
void copy_away(const std::byte* from, std::size_t size, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(copy_away)(from, size, to);
}

HWY_EXPORT(pack_rows);
void pack_rows(const void* from, bool is_float, std::size_t rows, std::size_t depth, Stored type, void* panel) {
  HWY_DYNAMIC_DISPATCH(pack_rows)(from, is_float, rows, depth, type, panel);
}

HWY_EXPORT(unpack_rows);
void unpack_rows(Stored type, const void* panel, std::size_t rows, std::size_t depth, void* to, bool is_float) {
  HWY_DYNAMIC_DISPATCH(unpack_rows)(type, panel, rows, depth, to, is_float);
}

HWY_EXPORT(quantize_panel);
void quantize_panel(Stored type, const void* panel, std::size_t depth, void* to) {
  HWY_DYNAMIC_DISPATCH(quantize_panel)(type, panel, depth, to);
}

}  // namespace troupe::cpu
#endif
