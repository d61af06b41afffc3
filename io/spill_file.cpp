#include <algorithm>
#include <cerrno>
#include <utility>

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#include <troupe/io/error.hpp>
#include <troupe/io/spill_file.hpp>

namespace troupe {

SpillFile::SpillFile(const fs::path& folder, std::size_t size) : file_(File::nameless(folder)) {
  size = std::max<std::size_t>(size, 1);
  errno = ::posix_fallocate(file_.descriptor(), 0, static_cast<off_t>(size));
  if (errno != 0) {
    throw Error("cannot write {} MiB to {}: {}", size >> 20, folder.string(), last_error());
  }
  void* start = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.descriptor(), 0);
  if (start == MAP_FAILED) throw Error("cannot map a file in {}: {}", folder.string(), last_error());
  bytes_ = {static_cast<std::byte*>(start), size};
}

SpillFile::~SpillFile() { ::munmap(bytes_.data(), bytes_.size()); }

void SpillFile::trim(std::span<const std::byte> part) const {
  if (part.empty()) return;
  // A fault maps the pages around it too, up to a huge page of them.
  constexpr std::size_t around = std::size_t{2} << 20;
  const auto offset = static_cast<std::size_t>(part.data() - bytes_.data());
  const std::size_t begin = offset < around ? 0 : (offset / around - 1) * around;
  ::madvise(&bytes_[begin], std::min(bytes_.size(), offset + part.size() + around) - begin, MADV_DONTNEED);
}

void SpillFile::read(std::span<const std::byte> part, std::byte* to) const {
  file_.read_at(part.data() - bytes_.data(), {to, part.size()});
}

void SpillFile::write(std::span<std::byte> part, const std::byte* from) const {
  file_.write_at(part.data() - bytes_.data(), {from, part.size()});
}

bool is_in_memory(const fs::path& folder) {
  struct statfs system{};
  if (::statfs(folder.c_str(), &system) != 0) return false;
  return system.f_type == TMPFS_MAGIC || std::cmp_equal(system.f_type, RAMFS_MAGIC);
}

}  // namespace troupe
