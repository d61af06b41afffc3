#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace troupe {

inline constexpr std::size_t huge_page = std::size_t{2} << 20;

enum class MemoryType : std::uint8_t { host, cuda };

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

/// Zeroed memory that this user's other processes on the host can attach by its id. It ends with the last of them,
/// however they end.
class SharedSegment {
 public:
  static std::shared_ptr<SharedSegment> create(std::size_t size);
  /// Attaches a segment by its id. Returns null if there is no such segment any more.
  static std::shared_ptr<SharedSegment> attach(int id);
  SharedSegment(const SharedSegment&) = delete;
  SharedSegment& operator=(const SharedSegment&) = delete;
  ~SharedSegment();

  int id() const { return id_; }
  void* data() const { return data_; }

 private:
  SharedSegment(int id, void* data) : id_(id), data_(data) {}

  int id_;
  void* data_;
};

/// Has the system back this memory now instead of at its first use. It changes no byte, so another thread may be
/// writing.
void populate(std::span<std::byte> memory);

/// These return the memory that this process holds now, and the most that it has held, in MiB.
double resident_memory_mib();
double peak_memory_mib();

/// Returns the memory of this host, or what a cgroup allows of it, in MiB.
double host_memory_mib();

}  // namespace troupe
