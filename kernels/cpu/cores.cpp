#include <algorithm>
#include <fstream>

#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <sched.h>

#include <troupe/kernels/cpu/cores.hpp>

namespace troupe {

int available_cores() {
  cpu_set_t allowed;
  // LibTorch counts physical cores and honours OMP_NUM_THREADS.
  int cores = at::get_num_threads();
  if (::sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = std::min(cores, CPU_COUNT(&allowed));
  long quota = 0, period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, static_cast<int>((quota + period - 1) / period));
  }
  return std::max(cores, 1);
}

void use_threads(int count) {
  // The first query makes the number belong to this thread.
  if (at::get_num_threads() != count) at::set_num_threads(count);
  // LLVM's OpenMP lets idle threads spin for 200 ms, on cores that another role has just been given.
  static const auto set_spin_ms = reinterpret_cast<void (*)(int)>(::dlsym(RTLD_DEFAULT, "kmp_set_blocktime"));
  if (set_spin_ms != nullptr) set_spin_ms(1);
}

void CoreShare::Seat::work() {
  int threads = 0;
  {
    const std::scoped_lock lock(share_.mutex_);
    auto& busy = share_.busy_;
    if (std::ranges::find(busy, this) == busy.end()) busy.push_back(this);
    // Each seat has one core. The rest are cut at the running sum of the weights, so that none is lost to rounding.
    const int spare = std::max(0, share_.cores_ - static_cast<int>(busy.size()));
    int before = 0, total = 0;
    for (const Seat* seat : busy) {
      if (seat == this) before = total;
      total += seat->weight_;
    }
    threads = total == 0 ? 1 : 1 + spare * (before + weight_) / total - spare * before / total;
  }
  if (threads != threads_) use_threads(threads_ = threads);
}

void CoreShare::Seat::rest() {
  const std::scoped_lock lock(share_.mutex_);
  std::erase(share_.busy_, this);
}

}  // namespace troupe
