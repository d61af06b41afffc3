#pragma once

#include <cstddef>
#include <span>

#include <troupe/io/files.hpp>

namespace troupe {

/// Zeroed bytes that are used like memory but kept in a file. The file has no name, so it ends with this object or its
/// process, however that ends.
class SpillFile {
 public:
  /// Takes its room on the disk at once, so that no later write can fail.
  SpillFile(const fs::path& folder, std::size_t size);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  std::span<std::byte> bytes() const { return bytes_; }
  /// Takes the pages of `part` out of this process's memory. Their contents stay, and other threads may be using them.
  void trim(std::span<const std::byte> part) const;
  /// These copy between `part` and ordinary memory, in a fraction of the time that the page faults of a plain copy
  /// would take.
  void read(std::span<const std::byte> part, std::byte* to) const;
  void write(std::span<std::byte> part, const std::byte* from) const;

 private:
  File file_;
  std::span<std::byte> bytes_;
};

/// Whether the files of this folder take up memory themselves, as those of a tmpfs do.
bool is_in_memory(const fs::path& folder);

}  // namespace troupe
