#pragma once

#include <array>
#include <vector>

#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/attention/gpu/ragged.hpp>

namespace troupe::gpu {

/// One call of cuDNN's ragged attention, which takes and returns what Flash does. It has no window, and a causal
/// sequence has as many queries as keys.
class Cudnn {
 public:
  Cudnn(bool causal, HeadShape shape) : causal_(causal), shape_(shape) {}

  void add(std::int64_t queries, std::int64_t keys);
  void send_to(at::Device device);

  std::array<at::Tensor, 2> forward(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const;
  std::array<at::Tensor, 3> backward(const at::Tensor& doutput, const at::Tensor& q, const at::Tensor& k,
                                     const at::Tensor& v, const at::Tensor& output, const at::Tensor& log_sum) const;

 private:
  /// `buffers` are those of RaggedAttention from `log_sum` on.
  void run(const Tensors& buffers) const;

  bool causal_;
  HeadShape shape_;
  std::vector<std::int32_t> queries_, keys_;
  /// These are the counts and offsets of RaggedAttention.
  Tensors tables_;
};

}  // namespace troupe::gpu
