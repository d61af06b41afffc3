#pragma once

#include <troupe/kernels/gpu/simt/thread.hpp>

namespace troupe::simt {

/// Copies many runs of values in one launch, each between float32 and bfloat16 in either direction.
struct Casts {
  static constexpr int threads = 256;
  using Shared = NoShared;

  struct Run {
    Values to, from;
    std::int64_t size;
  };

  const Run* runs;  // [count]
  std::int64_t count, blocks_each;

  std::int64_t blocks() const { return count * blocks_each; }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& /*shared*/) const {
    const Run own = runs[thread.block / blocks_each];
    const std::int64_t first = thread.block % blocks_each * threads + thread.index;
    for (std::int64_t i = first * pack_size; i < own.size; i += blocks_each * threads * pack_size) {
      own.to.store(i, own.from.load(i, own.size - i), own.size - i);
    }
  }
};

}  // namespace troupe::simt
