// xxHash picks its instructions from the compiler's flags, which CMakeLists.txt sets for this file.
#define XXH_INLINE_ALL
#include <xxhash.h>

namespace troupe {

XXH64_hash_t checksum_avx2(const void* bytes, size_t size) { return XXH3_64bits(bytes, size); }

}  // namespace troupe
