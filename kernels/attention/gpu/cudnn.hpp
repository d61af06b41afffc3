#pragma once

#include <array>
#include <vector>

#include <troupe/kernels/attention/gpu/ragged.hpp>
#include <troupe/kernels/autograd.hpp>

namespace troupe::gpu {

/// One call of cuDNN's ragged attention, which takes and returns what Flash does. It has no window, and a causal
/// sequence has as many queries as keys.
class Cudnn {
 public:
  explicit Cudnn(bool causal) : causal_(causal) {}

  void add(std::int64_t queries, std::int64_t keys);
  void send_to(at::Device device);

  std::array<at::Tensor, 2> forward(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const;
  std::array<at::Tensor, 3> backward(const at::Tensor& doutput, const at::Tensor& q, const at::Tensor& k,
                                     const at::Tensor& v, const at::Tensor& output, const at::Tensor& log_sum) const;

 private:
  /// The counts of the sequences' queries, or of their keys.
  struct Rows {
    void send_to(at::Device device, std::size_t sequences);

    std::vector<std::int32_t> on_host;
    at::Tensor counts, starts;
  };

  /// `buffers` are those of RaggedAttention from `log_sum` on.
  void run(const Tensors& buffers) const;

  bool causal_;
  Rows queries_, keys_;
};

}  // namespace troupe::gpu
