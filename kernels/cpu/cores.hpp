#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include <troupe/io/memory.hpp>

namespace troupe {

/// Whether this processor multiplies bfloat16 itself. Any other widens it first.
inline bool cpu_has_bfloat16() { return __builtin_cpu_supports("avx512bf16") != 0; }

/// Returns the number of cores that this process may use: its affinity mask, less what a cgroup quota takes away.
int available_cores();

/// Divides a host's cores among the roles that have work right now. A role alone gets all of them.
class CoreShare {
 public:
  /// Divides the cores among the roles of this process. Given a `table` from make_table(), it divides them among the
  /// roles of all processes that have that table.
  explicit CoreShare(int cores, std::shared_ptr<SharedSegment> table = nullptr);
  static std::shared_ptr<SharedSegment> make_table();

  /// One role's place. Use it from the thread that computes.
  class Seat {
   public:
    /// Busy seats get cores in proportion to their `weight`, and at least one. With `fixed_threads`, LibTorch's
    /// operators use that many, since their results depend on it, and Troupe's kernels use no more than the share.
    Seat(CoreShare& share, int weight, int fixed_threads = 0);
    Seat(const Seat&) = delete;
    Seat& operator=(const Seat&) = delete;
    ~Seat() { rest(); }

    /// Marks the role busy and sets this thread's LibTorch threads to its share. It is cheap enough for every layer.
    void work();
    /// Leaves the cores to the others.
    void rest();
    int threads() const { return threads_; }

   private:
    CoreShare& share_;
    int weight_, fixed_threads_;
    std::size_t index_;
    int threads_ = 0;
  };

 private:
  struct Table;

  int cores_;
  std::shared_ptr<Table> table_;
};

/// Sets how many threads LibTorch uses for work that the calling thread starts. Other threads keep their number.
void use_threads(int count);

/// Counts those of this thread's LibTorch threads that have a core of their own. It is for work whose result does not
/// depend on the number.
int kernel_threads();

/// Calls body(0) to body(count - 1) on the kernel_threads(), with at most one thread for each `grain` of calls.
/// Rethrows the first exception.
void for_each_index(std::size_t count, const std::function<void(std::size_t)>& body, std::size_t grain = 4);

}  // namespace troupe
