#include "flash.hpp"

#include <ATen/Functions.h>

#include "device.hpp"
#include <troupe/io/error.hpp>

namespace troupe::simulator {
namespace {

/// One sequence, in float32. Its tensors are [heads, rows, head_dim], with a copy of the keys for each query head.
struct Sequence {
  std::int64_t first_query, end_query, first_key, end_key, group;

  at::Tensor of_queries(const at::Tensor& x) const {
    return host_view(x).slice(0, first_query, end_query).transpose(0, 1);
  }
  at::Tensor of_keys(const at::Tensor& x) const { return host_view(x).slice(0, first_key, end_key).transpose(0, 1); }
  at::Tensor repeated(const at::Tensor& x) const { return of_keys(x).to(at::kFloat).repeat_interleave(group, 0); }

  /// `window` is how many keys a query sees before and after its own, or none for all.
  at::Tensor scores(const at::Tensor& q, const at::Tensor& k, bool causal, std::span<const c10::IValue> window) const {
    const auto all = of_queries(q).to(at::kFloat).matmul(repeated(k).mT()).div(std::sqrt(q.size(2)));
    const std::int64_t own = all.size(2) - all.size(1);
    auto seen = at::ones({all.size(1), all.size(2)}, at::kBool);
    if (!window[0].isNone()) seen = seen.triu(own - window[0].toInt());
    if (causal || !window[1].isNone()) seen = seen.tril(own + (causal ? 0 : window[1].toInt()));
    return all.masked_fill(seen.logical_not(), -INFINITY);
  }
};

/// `sizes` are the two lists of starts and the two bounds.
std::vector<Sequence> sequences_of(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                                   std::span<const c10::IValue> sizes) {
  ++counts().flash_calls;
  for (const at::Tensor& x : {q, k, v}) {
    ensure(x.dim() == 3 && x.dtype() == at::kBFloat16 && x.stride(2) == 1, "flash attention gets rows of bfloat16");
    ensure(x.size(2) % 8 == 0 && x.stride(0) % 8 == 0 && x.storage_offset() % 8 == 0, "its heads start on 16 bytes");
  }
  const auto queries = host_view(sizes[0].toTensor()), keys = host_view(sizes[1].toTensor());
  const auto *query = queries.const_data_ptr<std::int32_t>(), *key = keys.const_data_ptr<std::int32_t>();
  const std::int64_t count = queries.numel() - 1;
  ensure(count > 0 && keys.numel() == count + 1 && query[count] == q.size(0) && key[count] == k.size(0),
         "its sequences cover the rows");
  std::vector<Sequence> all;
  for (std::int64_t i = 0; i < count; ++i) {
    ensure(query[i + 1] - query[i] <= sizes[2].toInt() && key[i + 1] - key[i] <= sizes[3].toInt(), "its bounds hold");
    all.push_back({query[i], query[i + 1], key[i], key[i + 1], q.size(1) / k.size(1)});
  }
  return all;
}

}  // namespace

void flash_forward(torch::jit::Stack& stack) {
  const at::Tensor q = stack[0].toTensor(), k = stack[1].toTensor(), v = stack[2].toTensor();
  const auto output = at::empty_like(q), log_sum = at::empty({q.size(1), q.size(0)}, q.options().dtype(at::kFloat));
  for (const Sequence& one : sequences_of(q, k, v, std::span(stack).subspan(3))) {
    const auto scores = one.scores(q, k, stack[8].toBool(), std::span(stack).subspan(11));
    one.of_queries(output).copy_(scores.softmax(-1).matmul(one.repeated(v)));
    one.of_queries(log_sum.t()).copy_(scores.logsumexp(-1));
  }
  const auto unused = at::empty({0}, q.options());
  stack = {output, log_sum, unused, unused, unused};
}

void flash_backward(torch::jit::Stack& stack) {
  const auto tensor = [&](std::size_t i) { return stack[i].toTensor(); };
  const at::Tensor q = tensor(1), k = tensor(2), v = tensor(3), log_sum = tensor(5);
  ensure(log_sum.is_contiguous() && log_sum.size(0) == q.size(1) && log_sum.size(1) == q.size(0),
         "a log-sum-exp is [heads, rows]");
  const auto dq = at::empty_like(q), dk = at::empty_like(k), dv = at::empty_like(v);
  for (const Sequence& one : sequences_of(q, k, v, std::span(stack).subspan(6))) {
    // It goes by the output and the log-sum-exp that it is given, which may cover more keys than these.
    const auto doutput = one.of_queries(tensor(0)).to(at::kFloat);
    const auto weights = one.scores(q, k, stack[11].toBool(), std::span(stack).subspan(15))
                             .sub(one.of_queries(log_sum.t()).unsqueeze(-1))
                             .exp();
    const auto mean = doutput.mul(one.of_queries(tensor(4))).sum(-1, true);
    const auto dscores = doutput.matmul(one.repeated(v).mT()).sub(mean).mul(weights).div(std::sqrt(q.size(2)));
    const auto by_key_head = [&](const at::Tensor& x) { return x.unflatten(0, {-1, one.group}).sum(1); };
    one.of_queries(dq).copy_(dscores.matmul(one.repeated(k)));
    one.of_keys(dk).copy_(by_key_head(dscores.mT().matmul(one.of_queries(q).to(at::kFloat))));
    one.of_keys(dv).copy_(by_key_head(weights.mT().matmul(doutput)));
  }
  stack = {dq, dk, dv};
}

}  // namespace troupe::simulator
