#pragma once

#include <mutex>
#include <vector>

namespace troupe {

/// The cores that this process may use: its affinity mask, less what a cgroup quota takes away.
int available_cores();

/// Divides a host's cores among the roles that have work right now. A role alone gets all of them.
class CoreShare {
 public:
  explicit CoreShare(int cores) : cores_(cores) {}

  /// One role's place. Use it from the thread that computes.
  class Seat {
   public:
    /// Busy seats get cores in proportion to their `weight`, and at least one.
    Seat(CoreShare& share, int weight) : share_(share), weight_(weight) {}
    Seat(const Seat&) = delete;
    Seat& operator=(const Seat&) = delete;
    ~Seat() { rest(); }

    /// Marks the role busy and sets this thread's LibTorch threads to its share. Cheap enough for every layer.
    void work();
    /// Leaves the cores to the others.
    void rest();
    int threads() const { return threads_; }

   private:
    CoreShare& share_;
    int weight_;
    int threads_ = 0;
  };

 private:
  int cores_;
  std::mutex mutex_;
  std::vector<const Seat*> busy_;
};

/// Sets how many threads LibTorch uses for work that the calling thread starts. Other threads keep their number.
void use_threads(int count);

}  // namespace troupe
