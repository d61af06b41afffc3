#include <troupe/models/cache/decode_graphs.hpp>

namespace troupe {

std::unique_ptr<DecodeGraphs> record_decode_graphs(std::span<const Parameters* const>, const CachedState&,
                                                   std::int64_t) {
  return nullptr;
}

}  // namespace troupe
