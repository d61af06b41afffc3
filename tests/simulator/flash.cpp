#include "flash.hpp"

#include <ATen/Functions.h>

#include "attention.hpp"
#include "device.hpp"
#include <troupe/io/error.hpp>

namespace troupe::simulator {
namespace {

/// Where one sequence lies among the rows.
struct Place {
  std::int64_t first_query, end_query, first_key, end_key;

  at::Tensor of_queries(const at::Tensor& x) const {
    return host_view(x).slice(0, first_query, end_query).transpose(0, 1);
  }
  at::Tensor of_keys(const at::Tensor& x) const { return host_view(x).slice(0, first_key, end_key).transpose(0, 1); }

  /// `window` is how many keys a query sees before and after its own, or none for all.
  at::Tensor seen(bool causal, std::span<const c10::IValue> window) const {
    auto mask = at::ones({end_query - first_query, end_key - first_key}, at::kBool);
    const std::int64_t own = mask.size(1) - mask.size(0);
    if (!window[0].isNone()) mask = mask.triu(own - window[0].toInt());
    if (causal || !window[1].isNone()) mask = mask.tril(own + (causal ? 0 : window[1].toInt()));
    return mask;
  }
};

/// `sizes` are the two lists of starts and the two bounds.
std::vector<Place> places_of(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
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
  std::vector<Place> all;
  for (std::int64_t i = 0; i < count; ++i) {
    ensure(query[i + 1] - query[i] <= sizes[2].toInt() && key[i + 1] - key[i] <= sizes[3].toInt(), "its bounds hold");
    all.push_back({query[i], query[i + 1], key[i], key[i + 1]});
  }
  return all;
}

}  // namespace

void flash_forward(torch::jit::Stack& stack) {
  const at::Tensor q = stack[0].toTensor(), k = stack[1].toTensor(), v = stack[2].toTensor();
  const auto output = at::empty_like(q), log_sum = at::empty({q.size(1), q.size(0)}, q.options().dtype(at::kFloat));
  for (const Place& one : places_of(q, k, v, std::span(stack).subspan(3))) {
    Sequence{one.of_queries(q),
             one.of_keys(k),
             one.of_keys(v),
             one.of_queries(output),
             one.of_queries(log_sum.t()),
             one.seen(stack[8].toBool(), std::span(stack).subspan(11))}
        .forward();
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
  for (const Place& one : places_of(q, k, v, std::span(stack).subspan(6))) {
    Sequence{one.of_queries(q),
             one.of_keys(k),
             one.of_keys(v),
             one.of_queries(tensor(4)),
             one.of_queries(log_sum.t()),
             one.seen(stack[11].toBool(), std::span(stack).subspan(15))}
        .backward(one.of_queries(tensor(0)), one.of_queries(dq), one.of_keys(dk), one.of_keys(dv));
  }
  stack = {dq, dk, dv};
}

}  // namespace troupe::simulator
