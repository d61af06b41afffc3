#pragma once

#include <ucp/api/ucp.h>

#include <troupe/io/error.hpp>
#include <troupe/io/memory.hpp>

/// The files that call UCX share these helpers.
namespace troupe::ucx {

template <class Failure = Error>
void check(ucs_status_t status, std::string_view action, std::string_view peer = "") {
  if (status != UCS_OK) throw Failure("UCX could not {}{}: {}", action, peer, ucs_status_string(status));
}

inline ucs_memory_type_t native(MemoryType type) {
  return type == MemoryType::cuda ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

}  // namespace troupe::ucx
