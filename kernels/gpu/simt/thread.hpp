#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#define TROUPE_SIMT __host__ __device__ __forceinline__
#else
#define TROUPE_SIMT inline
#endif

#ifdef __CUDA_ARCH__
#define TROUPE_UNROLL _Pragma("unroll")
#else
#define TROUPE_UNROLL
#endif

/// Troupe's GPU kernels are written so that nvcc and a host compiler take the same text.
///
/// A kernel is a struct of its arguments, with `threads` per block, a `Shared` type, blocks() and run(thread, shared).
/// A thread has an `index` in its `block`, sync() for the block's barrier, an atomic add() that returns the old value,
/// and exchange(value, mask), which gives the value of lane `index ^ mask` and which the whole warp must call.
/// cuda/thread.cuh has the real one, and the tests one made of fibers.
namespace troupe::simt {

inline constexpr int warp_size = 32;

struct NoShared {};

template <class T>
TROUPE_SIMT constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

TROUPE_SIMT constexpr std::int64_t parts_of(std::int64_t whole, std::int64_t part) { return (whole + part - 1) / part; }

template <class To, class From>
TROUPE_SIMT To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

TROUPE_SIMT float fast_exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return std::exp(x);
#endif
}

/// Returns two bfloat16 in one word, each rounded to the nearest even.
TROUPE_SIMT std::uint32_t narrow_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  return bits_as<std::uint32_t>(__floats2bfloat162_rn(low, high));
#else
  const auto narrow = [](float x) {
    const auto bits = bits_as<std::uint32_t>(x);
    return std::isnan(x) ? 0x7fffU : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
#endif
}

/// A thread moves this many values at once: 16 bytes of bfloat16.
inline constexpr int pack_size = 8;

struct Pack {
  float at[pack_size];
};

/// Memory of float32 or bfloat16. The kernels that take it wait for memory, so the type is chosen at run time.
struct Values {
  void* data = nullptr;
  bool narrow = false;

  TROUPE_SIMT float get(std::int64_t i) const {
    if (!narrow) return static_cast<const float*>(data)[i];
    return bits_as<float>(static_cast<std::uint32_t>(static_cast<const std::uint16_t*>(data)[i]) << 16);
  }

  TROUPE_SIMT void set(std::int64_t i, float value) const {
    if (narrow) {
      static_cast<std::uint16_t*>(data)[i] = static_cast<std::uint16_t>(narrow_pair(value, 0));
    } else {
      static_cast<float*>(data)[i] = value;
    }
  }

  /// Reads only the first `count` values of a pack, and sets the rest to 0.
  TROUPE_SIMT Pack load(std::int64_t i, std::int64_t count = pack_size) const {
    Pack pack;
    const Words* words = words_at(i, count);
    if (words == nullptr) {
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) pack.at[j] = j < count ? get(i + j) : 0;
    } else if (narrow) {
      pack = widen(words[0]);
    } else {
      const Words low = words[0], high = words[1];
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) pack.at[j] = bits_as<float>(j < 4 ? low.at[j % 4] : high.at[j % 4]);
    }
    return pack;
  }

  /// Loads a pack of `a` and of `b` at each place. Where it can, it starts all the loads before it uses the first.
  template <int Places>
  static TROUPE_SIMT void load_both(const Values& a, const Values& b, const std::int64_t (&places)[Places], int count,
                                    Pack (&of_a)[Places], Pack (&of_b)[Places]) {
    bool quick = a.narrow && b.narrow;
    TROUPE_UNROLL
    for (const std::int64_t place : places) quick = quick && a.words_at(place, count) && b.words_at(place, count);
    if (!quick) {
      TROUPE_UNROLL
      for (int i = 0; i < Places; ++i) {
        of_a[i] = a.load(places[i], count);
        of_b[i] = b.load(places[i], count);
      }
      return;
    }
    TROUPE_UNROLL
    for (int i = 0; i < Places; ++i) {
      of_a[i] = widen(*reinterpret_cast<const Words*>(static_cast<const char*>(a.data) + 2 * places[i]));
      of_b[i] = widen(*reinterpret_cast<const Words*>(static_cast<const char*>(b.data) + 2 * places[i]));
    }
  }

  TROUPE_SIMT void store(std::int64_t i, const Pack& pack, std::int64_t count = pack_size) const {
    Words* words = words_at(i, count);
    const float* x = pack.at;
    if (words == nullptr) {
      TROUPE_UNROLL
      for (int j = 0; j < pack_size; ++j) {
        if (j < count) set(i + j, x[j]);
      }
    } else if (narrow) {
      words[0] = {{narrow_pair(x[0], x[1]), narrow_pair(x[2], x[3]), narrow_pair(x[4], x[5]), narrow_pair(x[6], x[7])}};
    } else {
      using Word = std::uint32_t;
      words[0] = {{bits_as<Word>(x[0]), bits_as<Word>(x[1]), bits_as<Word>(x[2]), bits_as<Word>(x[3])}};
      words[1] = {{bits_as<Word>(x[4]), bits_as<Word>(x[5]), bits_as<Word>(x[6]), bits_as<Word>(x[7])}};
    }
  }

 private:
  struct alignas(16) Words {
    std::uint32_t at[4];
  };

  static TROUPE_SIMT Pack widen(Words words) {
    Pack pack;
    TROUPE_UNROLL
    for (int j = 0; j < pack_size; ++j) {
      pack.at[j] = bits_as<float>(j % 2 == 0 ? words.at[j / 2] << 16 : words.at[j / 2] & 0xffff0000U);
    }
    return pack;
  }

  /// Returns null unless the pack is whole and aligned.
  TROUPE_SIMT Words* words_at(std::int64_t i, std::int64_t count) const {
    char* address = static_cast<char*>(data) + i * (narrow ? 2 : 4);
    const bool fits = count >= pack_size && reinterpret_cast<std::uintptr_t>(address) % sizeof(Words) == 0;
    return fits ? reinterpret_cast<Words*>(address) : nullptr;
  }
};

struct Sum {
  template <class T>
  TROUPE_SIMT T operator()(T a, T b) const {
    return a + b;
  }
};

/// Passes over a NaN, which the sum of exponentials that follows brings back.
struct Largest {
  TROUPE_SIMT float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Reduces over each run of `lanes` threads of a warp. `lanes` is a power of two. All threads of a run get the same
/// bits.
template <class Thread, class T, class Combine>
TROUPE_SIMT T reduce_lanes(const Thread& thread, T value, Combine combine, int lanes = warp_size) {
  TROUPE_UNROLL
  for (int mask = warp_size / 2; mask > 0; mask /= 2) {
    if (mask < lanes) value = combine(value, thread.exchange(value, mask));
  }
  return value;
}

/// Shared memory for reductions over a block.
template <class T, int Threads>
struct BlockReducer {
  static constexpr int warps = Threads / warp_size;

  /// Leaves each warp's result in `by_warp`, until the next call.
  template <class Thread, class Combine>
  TROUPE_SIMT T reduce(const Thread& thread, T value, Combine combine) {
    value = reduce_lanes(thread, value, combine);
    thread.sync();
    if (thread.index % warp_size == 0) by_warp[thread.index / warp_size] = value;
    thread.sync();
    value = by_warp[0];
    for (int warp = 1; warp < warps; ++warp) value = combine(value, by_warp[warp]);
    return value;
  }

  T by_warp[warps];
};

/// The base of a kernel whose threads have nothing to do with each other. `Self` has items() and work(item).
template <class Self>
struct Elementwise {  // NOLINT(bugprone-crtp-constructor-accessibility): a kernel has to stay an aggregate
  static constexpr int threads = 256;
  using Shared = NoShared;

  std::int64_t blocks() const { return parts_of(static_cast<const Self*>(this)->items(), threads); }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& /*shared*/) const {
    const auto* self = static_cast<const Self*>(this);
    if (const std::int64_t item = thread.block * threads + thread.index; item < self->items()) self->work(item);
  }
};

}  // namespace troupe::simt
