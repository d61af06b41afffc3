#include <xxhash.h>

#include <troupe/io/hash.hpp>

namespace troupe {

// Packaged builds of xxHash use only SSE2, which is slower than the memory that weights travel through.
XXH64_hash_t checksum_avx2(const void* bytes, size_t size);
XXH64_hash_t checksum_avx512(const void* bytes, size_t size);

std::uint64_t checksum(std::span<const std::byte> bytes) {
  if (__builtin_cpu_supports("avx512f")) return checksum_avx512(bytes.data(), bytes.size());
  if (__builtin_cpu_supports("avx2")) return checksum_avx2(bytes.data(), bytes.size());
  return XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace troupe
