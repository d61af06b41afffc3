#pragma once

#include <array>
#include <optional>
#include <vector>

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>

#include <troupe/kernels/attention/attention.hpp>
#include <troupe/kernels/gpu/support.hpp>

namespace troupe::gpu {

/// One call of LibTorch's variable-length flash attention. Queries and keys are [rows, heads, head_dim]. Where a causal
/// sequence has fewer queries than keys, they are its last.
class Flash {
 public:
  /// Only causal attention may have a window.
  explicit Flash(bool causal, std::int64_t window = no_window) : causal_(causal) {
    if (window == no_window) return;
    before_ = window - 1;
    after_ = 0;
  }

  /// Adds the next sequence. Neither count is 0.
  void add(std::int64_t queries, std::int64_t keys) {
    query_starts_.push_back(query_starts_.back() + static_cast<std::int32_t>(queries));
    key_starts_.push_back(key_starts_.back() + static_cast<std::int32_t>(keys));
    most_queries_ = std::max(most_queries_, queries);
    most_keys_ = std::max(most_keys_, keys);
  }

  bool empty() const { return query_starts_.size() == 1; }

  /// Copies the sequences' starts to the device. Call it after the last add().
  void send_to(at::Device device) {
    queries_ = upload<std::int32_t>(query_starts_, at::kInt, device);
    keys_ = upload<std::int32_t>(key_starts_, at::kInt, device);
  }

  /// Returns the output, and the log-sum-exp [heads, rows].
  std::array<at::Tensor, 2> forward(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const {
    const auto all = at::_flash_attention_forward(q, k, v, queries_, keys_, most_queries_, most_keys_, /*dropout_p=*/0,
                                                  causal_, /*return_debug_mask=*/false, /*scale=*/{}, before_, after_);
    return {std::get<0>(all).contiguous(), std::get<1>(all).contiguous()};
  }

  /// Returns the gradients of q, k and v. Without dropout it reads no random state.
  std::array<at::Tensor, 3> backward(const at::Tensor& doutput, const at::Tensor& q, const at::Tensor& k,
                                     const at::Tensor& v, const at::Tensor& output, const at::Tensor& log_sum) const {
    const auto words = q.options().dtype(at::kUInt64);
    const auto [dq, dk, dv] = at::_flash_attention_backward(
        doutput, q, k, v, output, log_sum, queries_, keys_, most_queries_, most_keys_,
        /*dropout_p=*/0, causal_, at::empty({2}, words), at::empty({}, words), /*scale=*/{}, before_, after_);
    return {dq, dk, dv};
  }

 private:
  bool causal_;
  /// A query sees this many keys on each side of its own.
  std::optional<std::int64_t> before_, after_;
  std::vector<std::int32_t> query_starts_{0}, key_starts_{0};
  /// These are upper bounds. One query per sequence would choose a path for decoding, which lays its log-sum-exp out
  /// differently.
  std::int64_t most_queries_ = 2, most_keys_ = 2;
  at::Tensor queries_, keys_;
};

/// Returns views of the queries, keys and values in `qkv`, as Flash takes them.
inline std::array<at::Tensor, 3> split_rows(const at::Tensor& qkv, HeadShape shape) {
  std::array<at::Tensor, 3> parts = split_heads(qkv, shape);
  for (at::Tensor& part : parts) part = part[0].transpose(0, 1);
  return parts;
}

}  // namespace troupe::gpu
