#include <bit>

#include <ATen/ops/empty.h>

#include <troupe/kernels/attention/gpu/cudnn.hpp>
#include <troupe/kernels/gpu/support.hpp>

namespace troupe::gpu {
namespace {

/// Rounds a size up to a power of two, so that a run compiles few graphs.
std::int64_t bound(std::int64_t size, std::int64_t least) {
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::max(size, least))));
}

// A bound of one query would choose a kernel for decoding, which writes only some heads' log-sum-exp.
constexpr std::int64_t least_sequences = 32, least_rows = 1024;

at::Tensor blank_like(const at::Tensor& x) { return at::empty(x.sizes(), x.options()); }

}  // namespace

void Cudnn::add(std::int64_t queries, std::int64_t keys) {
  queries_.push_back(static_cast<std::int32_t>(queries));
  keys_.push_back(static_cast<std::int32_t>(keys));
}

void Cudnn::send_to(at::Device device) {
  queries_.resize(bound(std::ssize(queries_), least_sequences));
  keys_.resize(queries_.size());
  const auto offsets = [&](std::span<const std::int32_t> counts, std::int64_t width) {
    std::vector<std::int64_t> starts{0};
    for (const std::int32_t count : counts) starts.push_back(starts.back() + count * width);
    return upload<std::int64_t>(starts, at::kLong, device);
  };
  tables_ = {upload<std::int32_t>(queries_, at::kInt, device), upload<std::int32_t>(keys_, at::kInt, device),
             offsets(queries_, shape_.heads * shape_.head_dim), offsets(keys_, shape_.kv_heads * shape_.head_dim),
             offsets(queries_, shape_.heads)};
}

void Cudnn::run(const Tensors& buffers) const {
  Tensors all = tables_;
  for (const at::Tensor& buffer : buffers) all.push_back(buffer.contiguous());
  const at::Tensor &q = all[RaggedAttention::q], &k = all[RaggedAttention::k];
  RaggedAttention call{
      {std::ssize(queries_), bound(q.size(0), least_rows), bound(k.size(0), least_rows), shape_.heads, shape_.kv_heads,
       shape_.head_dim, causal_, /*is_backward=*/all.size() > RaggedAttention::doutput},
      {}};
  const Launch launch(q);
  std::ranges::transform(all, call.buffers.begin(), [&](const at::Tensor& x) { return launch.address<void>(x); });
  driver()->launch(q.device(), call);
}

std::array<at::Tensor, 2> Cudnn::forward(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const {
  const auto output = blank_like(q), log_sum = at::empty({q.size(0), q.size(1)}, q.options().dtype(at::kFloat));
  run({log_sum, q, k, v, output});
  return {output, log_sum.t().contiguous()};
}

std::array<at::Tensor, 3> Cudnn::backward(const at::Tensor& doutput, const at::Tensor& q, const at::Tensor& k,
                                          const at::Tensor& v, const at::Tensor& output,
                                          const at::Tensor& log_sum) const {
  const auto dq = blank_like(q), dk = blank_like(k), dv = blank_like(v);
  run({log_sum.t(), q, k, v, output, doutput, dq, dk, dv});
  return {dq, dk, dv};
}

}  // namespace troupe::gpu
