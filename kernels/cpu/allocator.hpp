#pragma once

#include <cstddef>

namespace troupe {

/// Makes LibTorch reuse the large CPU buffers that it frees, and put them on huge pages. Fresh memory costs a page
/// fault for every 4 KiB, which takes longer than most of the ops that fill it. The change holds for the whole process,
/// from now on.
void use_caching_allocator();

/// Returns the bytes of all large tensors that exist now.
std::size_t allocated_bytes();

/// Returns the unused buffers to the system.
void release_cached_memory();

/// While it lives, the calling thread's new tensors get their pages at once, so it is for tensors that are written in
/// full. Otherwise all threads of a kernel would run into the same huge page, and each would have one cleared.
class EagerPages {
 public:
  EagerPages();
  EagerPages(const EagerPages&) = delete;
  EagerPages& operator=(const EagerPages&) = delete;
  ~EagerPages();
};

}  // namespace troupe
