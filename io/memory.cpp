#include <algorithm>
#include <fstream>
#include <memory>

#include <sys/mman.h>
#include <sys/shm.h>

#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/memory.hpp>

namespace troupe {

namespace {

double proc_figure_mib(const char* path, std::string_view label) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(label)) return std::stod(line.substr(label.size())) / 1024;
  }
  return 0;
}

}  // namespace

Pages::Pages(std::size_t size) {
  const bool huge = size >= huge_page;
  std::size_t space = huge ? size + huge_page : size;
  void* start = ::mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw Error("out of memory: the system refused {} MiB", size >> 20);
  mapping_ = {static_cast<std::byte*>(start), space};
  if (huge) ::madvise(std::align(huge_page, size, start, space), size, MADV_HUGEPAGE);
  bytes_ = {static_cast<std::byte*>(start), size};
}

Pages::~Pages() { ::munmap(mapping_.data(), mapping_.size()); }

std::shared_ptr<SharedSegment> SharedSegment::create(std::size_t size) {
  const int id = ::shmget(IPC_PRIVATE, size, IPC_CREAT | 0600);
  auto segment = attach(id);
  // Linux lets others attach a removed segment for as long as anyone has it.
  if (id >= 0) ::shmctl(id, IPC_RMID, nullptr);
  if (!segment) throw Error("the system refused {} bytes of shared memory. Check its limits with ipcs -l", size);
  return segment;
}

std::shared_ptr<SharedSegment> SharedSegment::attach(int id) {
  void* data = ::shmat(id, nullptr, 0);
  if (reinterpret_cast<std::intptr_t>(data) == -1) return nullptr;
  return std::shared_ptr<SharedSegment>(new SharedSegment(id, data));
}

SharedSegment::~SharedSegment() { ::shmdt(data_); }

void populate(std::span<std::byte> memory) {
  // This is MADV_POPULATE_WRITE, which exists from Linux 5.14 on. Where it is refused, the pages come with their first
  // use.
  constexpr int populate_write = 23;
  void* start = memory.data();
  std::size_t size = memory.size();
  if (std::align(4096, 1, start, size) == nullptr) return;
  // The loop goes from the end, to meet a writer that starts at the front. It goes in pieces, since no thread can map
  // memory meanwhile.
  for (std::size_t end = size; end > 0;) {
    const std::size_t begin = (end - 1) / huge_page * huge_page;
    ::madvise(static_cast<std::byte*>(start) + begin, end - begin, populate_write);
    end = begin;
  }
}

double resident_memory_mib() { return proc_figure_mib("/proc/self/status", "VmRSS:"); }

// This avoids getrusage, whose figure starts at that of the process that started this one.
double peak_memory_mib() { return proc_figure_mib("/proc/self/status", "VmHWM:"); }

double host_memory_mib() {
  const double limit = std::min(cgroup_limit("memory.max"), cgroup_limit("memory.limit_in_bytes"));
  return std::min(proc_figure_mib("/proc/meminfo", "MemTotal:"), limit / (1 << 20));
}

}  // namespace troupe
