#pragma once

#include <cstddef>
#include <span>

namespace troupe {

/// Memory straight from the system, on huge pages where it is large enough. It takes up room only once it is touched.
class Pages {
 public:
  explicit Pages(std::size_t size);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> mapping_, bytes_;
};

/// Has the system back this memory now instead of at its first use. It changes no byte, so another thread may be
/// writing.
void populate(std::span<std::byte> memory);

/// The most memory that this process has held, in MiB.
double peak_memory_mib();

}  // namespace troupe
