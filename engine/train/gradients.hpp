#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/net/collectives.hpp>

namespace troupe {

/// The gradients of one rank, and their sum over all ranks.
///
/// They are laid end to end in the order in which the backward pass finishes them, and cut into buckets of one size,
/// so a large gradient spans several. The order is fixed: every rank starts the same sums, whatever it has computed.
class Gradients {
 public:
  /// Gives each parameter a gradient of zeros. `stages` are those of parameter_stages(). `ranks` must outlive it, and
  /// is null for a rank alone.
  Gradients(const std::vector<at::Tensor>& parameters, const std::vector<std::size_t>& stages,
            const RunConfig::Trainer& settings, Collectives* ranks);

  /// The gradients of this stage and above are final: starts on the buckets that hold no others.
  void start_sum(std::size_t stage);
  /// Starts on the rest, and waits until each gradient is the sum.
  void finish_sum();

  double norm() const;
  void zero();

 private:
  struct Entry {
    at::Tensor gradient;
    /// Its place in the buckets, unless it is a view of that.
    at::Tensor copy;
    std::size_t stage;
    std::int64_t first;
  };

  Collectives* ranks_;
  std::int64_t bucket_values_;
  std::vector<Entry> entries_;
  at::Tensor buckets_;
  /// Entries that are in their buckets, and values whose sum has started.
  std::size_t filled_ = 0;
  std::int64_t started_ = 0;
};

}  // namespace troupe
