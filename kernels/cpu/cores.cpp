#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <limits>

#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/host.hpp>
#include <troupe/kernels/cpu/cores.hpp>

namespace troupe {
namespace {

// Like LibTorch's number of threads, it belongs to the thread that starts the work.
thread_local int own_cores = std::numeric_limits<int>::max();

}  // namespace

int available_cores() {
  // LibTorch counts physical cores and honours OMP_NUM_THREADS. torchrun sets that to 1 by itself, so that its
  // processes do not crowd each other out, but these divide the cores.
  const bool is_torchruns = !environment("TORCHELASTIC_RUN_ID").empty() && environment("OMP_NUM_THREADS") == "1";
  const auto allowed = static_cast<int>(allowed_cores().size());
  const int cores = is_torchruns ? allowed : std::min(at::get_num_threads(), allowed);
  return std::max(1, static_cast<int>(std::min<double>(cores, std::ceil(cgroup_limit("cpu.max")))));
}

void use_threads(int count) {
  // At a thread's first use LibTorch gives it the number that any thread has set last. It does so twice, since its
  // library and its inline code each have their own record of that. Both must be over before the number is set.
  at::get_num_threads();
  at::internal::lazy_init_num_threads();
  at::set_num_threads(count);
  own_cores = count;
  // LLVM's OpenMP lets idle threads spin for 200 ms, on cores that another role has just been given.
  static const auto set_spin_ms = reinterpret_cast<void (*)(int)>(::dlsym(RTLD_DEFAULT, "kmp_set_blocktime"));
  if (set_spin_ms != nullptr) set_spin_ms(1);
}

int kernel_threads() { return std::min(own_cores, at::get_num_threads()); }

void for_each_index(std::size_t count, const std::function<void(std::size_t)>& body, std::size_t grain) {
  // The indices are taken one by one, since they differ in size and a thread may have to share its core.
  std::atomic<std::size_t> next = 0;
  const auto worth = static_cast<std::int64_t>(divide_up(count, grain));
  at::parallel_for(0, std::min<std::int64_t>(worth, kernel_threads()), 1, [&](std::int64_t, std::int64_t) {
    for (std::size_t i = 0; (i = next++) < count;) body(i);
  });
}

/// The table is valid as all zeros, and has no lock that a killed process could keep.
struct CoreShare::Table {
  struct Entry {
    std::atomic<int> weight;
    /// It is on the steady clock, which a host's processes share.
    std::atomic<double> busy_until;
  };

  std::atomic<std::size_t> taken;
  std::array<Entry, 4096> entries;
};

CoreShare::CoreShare(int cores, std::shared_ptr<SharedSegment> table)
    : cores_(cores), table_(table ? nullptr : std::make_shared<Table>()) {
  if (!table) return;
  auto* shared = static_cast<Table*>(table->data());
  table_ = {std::move(table), shared};
  // This process may replace one that died at work. Those that live are back with their next layer.
  for (Table::Entry& entry : table_->entries) entry.busy_until = 0;
}

std::shared_ptr<SharedSegment> CoreShare::make_table() { return SharedSegment::create(sizeof(Table)); }

CoreShare::Seat::Seat(CoreShare& share, int weight, int fixed_threads)
    : share_(share),
      weight_(weight),
      fixed_threads_(fixed_threads),
      index_(share.table_->taken++ % share.table_->entries.size()) {
  share_.table_->entries[index_].weight = weight;
}

void CoreShare::Seat::work() {
  // A role that has died or frozen gives its cores up after this long.
  constexpr double lease_seconds = 30;
  Table& table = *share_.table_;
  const double now = steady_seconds();
  table.entries[index_].busy_until = now + lease_seconds;
  int busy = 0, before = 0, total = 0;
  for (std::size_t i = 0; i < std::min(table.taken.load(), table.entries.size()); ++i) {
    if (i == index_) before = total;
    if (table.entries[i].busy_until < now) continue;
    ++busy;
    total += table.entries[i].weight;
  }
  // Each seat has one core. The rest are cut at the running sum of the weights, so that none is lost to rounding.
  const int spare = std::max(0, share_.cores_ - busy);
  const int share = total == 0 ? 1 : 1 + spare * (before + weight_) / total - spare * before / total;
  const int threads = fixed_threads_ > 0 ? fixed_threads_ : share;
  if (threads != threads_) use_threads(threads_ = threads);
  own_cores = share;
}

void CoreShare::Seat::rest() { share_.table_->entries[index_].busy_until = 0; }

}  // namespace troupe
