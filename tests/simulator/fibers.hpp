#pragma once

#include <cstdint>
#include <cstring>
#include <functional>

namespace troupe::simulator {

/// What a kernel of gpu/simt runs on here.
struct Thread {
  int index;
  std::int64_t block;

  void sync() const;
  static std::uint32_t add(std::uint32_t& shared, std::uint32_t value) { return (shared += value) - value; }

  template <class T>
  T exchange(T value, int mask) const {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    bits = exchange_bits(bits, mask);
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  std::uint64_t exchange_bits(std::uint64_t bits, int mask) const;
};

/// Runs the threads of one block as fibers. Each warp goes as far as it can before the next starts, and odd blocks take
/// their warps backwards, so a missing barrier changes the result. Throws if some threads never come to a barrier or
/// an exchange that others wait at.
void run_block(std::int64_t block, int threads, const std::function<void(const Thread&)>& body);

}  // namespace troupe::simulator
