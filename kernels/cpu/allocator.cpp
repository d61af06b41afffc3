#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include <troupe/io/arithmetic.hpp>
#include <troupe/io/memory.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/cores.hpp>

namespace troupe {
namespace {

// malloc reuses smaller blocks well enough.
constexpr std::size_t smallest_cached = std::size_t{64} << 10;

/// Tells AddressSanitizer that only the first `size` bytes of a block may be used.
void expose([[maybe_unused]] Pages& block, [[maybe_unused]] std::size_t size) {
#ifdef __SANITIZE_ADDRESS__
  __asan_poison_memory_region(block.bytes().data(), block.bytes().size());
  __asan_unpoison_memory_region(block.bytes().data(), size);
#endif
}

thread_local bool faults_eagerly = false;

/// Takes the page faults of a new block, with one thread for each huge page. A new block may be written to, which
/// unlike populate() does not keep other threads from mapping memory.
void fault_in(std::span<std::byte> block) {
  const auto touch = [&](std::size_t page) {
    for (std::size_t at = page * huge_page; at < std::min(block.size(), (page + 1) * huge_page); at += 4096)
      block[at] = {};
  };
  for_each_index(divide_up(block.size(), huge_page), touch, 1);
}

class CachingAllocator final : public c10::Allocator {
 public:
  /// The instance is never destroyed, because tensors may be freed after static destructors have run.
  static CachingAllocator& instance() {
    static auto* allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(std::size_t size) override {
    void* data = size < smallest_cached ? c10::alloc_cpu(size) : take(size);
    return {data, data, &give_back, c10::Device(c10::DeviceType::CPU)};
  }

  // oneDNN frees through this, with nothing but the address.
  c10::DeleterFnPtr raw_deleter() const override { return &give_back; }

  void copy_data(void* to, const void* from, std::size_t size) const override { default_copy_data(to, from, size); }

  std::size_t allocated() {
    const std::scoped_lock lock(mutex_);
    std::size_t sum = 0;
    for (const auto& [address, loan] : lent_) sum += loan.asked;
    return sum;
  }

  void release() {
    const std::scoped_lock lock(mutex_);
    shrink_to(0);
    peak_ = used_;
  }

 private:
  struct Loan {
    std::unique_ptr<Pages> block;
    /// A reused block may be larger than this.
    std::size_t asked;
  };

  void* take(std::size_t size) {
    std::unique_lock lock(mutex_);
    std::unique_ptr<Pages> block;
    const auto fit = free_.lower_bound(size);
    const bool is_cached = fit != free_.end() && fit->first <= size + size / 2;
    if (is_cached) {
      cached_ -= fit->first;
      block = std::move(free_.extract(fit).mapped());
    } else {
      // Batches differ in size, so blocks that fit nothing pile up. The cache adds little to the peak that use set.
      const std::size_t limit = std::max(peak_, used_ + size) + slack;
      shrink_to(limit - used_ - size);
      block = std::make_unique<Pages>(size);
    }
    expose(*block, size);
    used_ += block->bytes().size();
    peak_ = std::max(peak_, used_);
    const std::span bytes = block->bytes();
    lent_.emplace(bytes.data(), Loan{std::move(block), size});
    lock.unlock();
    if (!is_cached && faults_eagerly && size >= huge_page) fault_in(bytes);
    return bytes.data();
  }

  static void give_back(void* data) {
    // Only an address at the start of a page can be a block's, which spares nearly all small tensors the lock.
    if (reinterpret_cast<std::uintptr_t>(data) % 4096 != 0 || !instance().keep(data)) c10::free_cpu(data);
  }

  /// Returns false if `data` is not one of the blocks.
  bool keep(void* data) {
    const std::scoped_lock lock(mutex_);
    auto loan = lent_.extract(data);
    if (loan.empty()) return false;
    std::unique_ptr<Pages>& block = loan.mapped().block;
    const std::size_t size = block->bytes().size();
    expose(*block, 0);
    used_ -= size;
    cached_ += size;
    // It goes in front of its equals, since the block that was used last is the likeliest to be in the processor's
    // cache.
    free_.emplace_hint(free_.lower_bound(size), size, std::move(block));
    return true;
  }

  void shrink_to(std::size_t bytes) {
    while (cached_ > bytes) {
      expose(*free_.begin()->second, free_.begin()->first);
      cached_ -= free_.begin()->first;
      free_.erase(free_.begin());
    }
  }

  static constexpr std::size_t slack = std::size_t{64} << 20;

  std::mutex mutex_;
  std::multimap<std::size_t, std::unique_ptr<Pages>> free_;
  std::unordered_map<void*, Loan> lent_;
  std::size_t used_ = 0, cached_ = 0, peak_ = 0;
};

}  // namespace

void use_caching_allocator() {
  static std::once_flag once;
  std::call_once(once, [] {
    c10::SetCPUAllocator(&CachingAllocator::instance(), 1);
    // Where another malloc takes the place of glibc's, the first call sets glibc's up. Two at once would crash.
    ::malloc_trim(0);
  });
}

EagerPages::EagerPages() { faults_eagerly = true; }
EagerPages::~EagerPages() { faults_eagerly = false; }

std::size_t allocated_bytes() { return CachingAllocator::instance().allocated(); }

void release_cached_memory() {
  CachingAllocator::instance().release();
  ::malloc_trim(0);
}

}  // namespace troupe
