#include <cstring>

#include <troupe/kernels/cpu/simd.hpp>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "troupe/kernels/cpu/copy.cpp"
#include <hwy/foreach_target.h>
#include <troupe/kernels/cpu/tile-inl.hpp>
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

void pack_rows(const float* from, std::size_t rows, std::size_t depth, float* panel) {
  for (std::size_t column = 0; column < depth; column += lanes) {
    float* to = panel + column * panel_width;
    for (std::size_t i = 0; i < panel_width * sizeof(Vec); i += line_bytes) fetch(to, bytes_ahead + i);
    transpose(from + column, depth, rows, std::min(lanes, depth - column), to, panel_width);
  }
}

void unpack_rows(const float* panel, std::size_t rows, std::size_t depth, float* to) {
  transpose(panel, panel_width, depth, rows, to, depth);
}

}  // namespace troupe::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace troupe::cpu {

HWY_EXPORT(copy_cold);
void copy_cold(const std::byte* from, std::size_t size, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(copy_cold)(from, size, to);
}

HWY_EXPORT(pack_rows);
void pack_rows(const float* from, std::size_t rows, std::size_t depth, float* panel) {
  HWY_DYNAMIC_DISPATCH(pack_rows)(from, rows, depth, panel);
}

HWY_EXPORT(unpack_rows);
void unpack_rows(const float* panel, std::size_t rows, std::size_t depth, float* to) {
  HWY_DYNAMIC_DISPATCH(unpack_rows)(panel, rows, depth, to);
}

}  // namespace troupe::cpu
#endif
