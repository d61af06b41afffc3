#include <bit>
#include <numeric>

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
  queries_.on_host.push_back(static_cast<std::int32_t>(queries));
  keys_.on_host.push_back(static_cast<std::int32_t>(keys));
}

void Cudnn::Rows::send_to(at::Device device, std::size_t sequences) {
  on_host.resize(sequences);
  std::vector<std::int64_t> sums(sequences + 1);
  std::partial_sum(on_host.begin(), on_host.end(), sums.begin() + 1);
  counts = upload<std::int32_t>(on_host, at::kInt, device);
  starts = upload<std::int64_t>(sums, at::kLong, device);
}

void Cudnn::send_to(at::Device device) {
  const std::int64_t sequences = bound(std::ssize(queries_.on_host), least_sequences);
  queries_.send_to(device, sequences);
  keys_.send_to(device, sequences);
}

void Cudnn::run(const Tensors& buffers) const {
  const at::Tensor &q = buffers[1], &k = buffers[2];
  const std::int64_t heads = q.size(1), kv_heads = k.size(1), head_dim = q.size(2);
  Tensors all{queries_.counts, keys_.counts, queries_.starts.mul(heads * head_dim),
              keys_.starts.mul(kv_heads * head_dim), queries_.starts.mul(heads)};
  for (const at::Tensor& buffer : buffers) all.push_back(buffer.contiguous());
  RaggedAttention call{{queries_.counts.numel(), bound(q.size(0), least_rows), bound(k.size(0), least_rows), heads,
                        kv_heads, head_dim, causal_, /*is_backward=*/all.size() > RaggedAttention::doutput},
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
