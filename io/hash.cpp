#include <xxhash.h>

#include <troupe/io/hash.hpp>

namespace troupe {

std::uint64_t checksum(std::span<const std::byte> bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace troupe
