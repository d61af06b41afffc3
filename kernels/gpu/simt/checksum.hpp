#pragma once

#include <span>
#include <vector>

#include <troupe/kernels/gpu/simt/thread.hpp>

namespace troupe::simt {

/// A piece's checksum is the sum of a term per 8 bytes, so that any number of threads give the same. For one place,
/// different words have different terms.
struct Checksums {
  static constexpr int threads = 256;
  using Shared = BlockReducer<std::uint64_t, threads>;

  struct Piece {
    std::int64_t offset, size;
  };

  const unsigned char* memory;
  const Piece* pieces;  // [count]. Each starts on 8 bytes.
  std::uint64_t* sums;  // [count, blocks_each]
  std::int64_t count, blocks_each;

  std::int64_t blocks() const { return count * blocks_each; }

  static std::vector<std::uint64_t> on_host(std::span<const std::span<const std::byte>> all) {
    std::vector<std::uint64_t> totals;
    for (const std::span<const std::byte> piece : all)
      totals.push_back(sum(reinterpret_cast<const unsigned char*>(piece.data()), std::ssize(piece), 0, 1));
    return totals;
  }

  template <class Thread>
  TROUPE_SIMT void run(const Thread& thread, Shared& shared) const {
    const Piece piece = pieces[thread.block / blocks_each];
    const std::uint64_t own = sum(memory + piece.offset, piece.size,
                                  thread.block % blocks_each * threads + thread.index, blocks_each * threads);
    const std::uint64_t total = shared.reduce(thread, own, Sum());
    if (thread.index == 0) sums[thread.block] = total;
  }

 private:
  /// It sums every `step`-th word from `first` on.
  static TROUPE_SIMT std::uint64_t sum(const unsigned char* bytes, std::int64_t size, std::int64_t first,
                                       std::int64_t step) {
    std::uint64_t total = 0;
    std::int64_t i = first;
    for (; i < size / 8; i += step) total += term(reinterpret_cast<const std::uint64_t*>(bytes)[i], i);
    if (i > size / 8) return total;
    // The last word has the bytes that are left, and their number.
    auto word = static_cast<std::uint64_t>(size % 8);
    for (std::int64_t at = 8 * i; at < size; ++at) word = word << 8 | bytes[at];
    return total + term(word, i);
  }

  /// It mixes with SplitMix64's constants.
  static TROUPE_SIMT std::uint64_t term(std::uint64_t word, std::int64_t index) {
    word += static_cast<std::uint64_t>(index + 1) * 0x9e3779b97f4a7c15U;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9U;
    word = (word ^ word >> 27) * 0x94d049bb133111ebU;
    return word ^ word >> 31;
  }
};

}  // namespace troupe::simt
