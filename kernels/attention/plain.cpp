#include <cmath>
#include <limits>

#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>

#include <troupe/kernels/attention/attention.hpp>

namespace troupe::plain {
namespace {

/// Returns the attention of q [1, heads, queries, dim] over k and v [1, kv_heads, keys, dim], where the queries are the
/// last of the keys.
at::Tensor causal_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, std::int64_t window) {
  const auto queries = q.size(2), keys = k.size(2), group = q.size(1) / k.size(1);
  const auto all = at::ones({queries, keys}, q.options().dtype(at::kBool));
  auto hidden = all.triu(keys - queries + 1);
  if (keys > window) hidden.logical_or_(all.tril(keys - queries - window));
  const auto scores = q.matmul(k.repeat_interleave(group, 1).transpose(2, 3)).div(std::sqrt(q.size(3)));
  const auto weights = scores.masked_fill(hidden, -std::numeric_limits<double>::infinity()).softmax(-1);
  return weights.matmul(v.repeat_interleave(group, 1)).squeeze(0).transpose(0, 1).flatten(1);
}

}  // namespace

at::Tensor forest_attention(const at::Tensor& qkv, std::span<const Segment> segments, HeadShape shape,
                            std::int64_t window) {
  Tensors paths, outputs;
  for (const auto& [parent, first_row, rows, position] : segments) {
    const auto own = qkv.narrow(0, first_row, rows);
    paths.push_back(parent == no_parent ? own : at::cat({paths[parent], own}));
    const auto [q, k, v] = split_heads(paths.back(), shape);
    outputs.push_back(causal_attention(q.slice(2, position), k, v, window));
  }
  return at::cat(outputs);
}

at::Tensor paged_attention(const at::Tensor& qkv, const KvPages& cache, const PagedBatch& batch, HeadShape shape,
                           std::int64_t window) {
  const auto [q, k, v] = split_heads(qkv, shape);
  const auto keys = cache.keys.transpose(2, 3);
  const auto gather = [&](const at::Tensor& pages, const PagedRow& row) {
    std::vector<at::Tensor> parts;
    for (const PageRun& run : {row.prefix, row.own}) {
      for (std::int32_t done = 0; done < run.length; done += page_tokens) {
        parts.push_back(pages[batch.page_table[run.first + done / page_tokens]].slice(1, 0, run.length - done));
      }
    }
    return at::cat(parts, 1).unsqueeze(0);
  };
  for (std::int64_t i = 0; i < qkv.size(0); ++i) {
    const PageRun& own = batch.rows[i].own;
    const auto page = batch.page_table[own.first + (own.length - 1) / page_tokens];
    keys[page].select(1, (own.length - 1) % page_tokens).copy_(k[0].select(1, i));
    cache.values[page].select(1, (own.length - 1) % page_tokens).copy_(v[0].select(1, i));
  }
  std::vector<at::Tensor> outputs;
  outputs.reserve(batch.rows.size());
  for (std::int64_t i = 0; i < qkv.size(0); ++i) {
    outputs.push_back(
        causal_attention(q.narrow(2, i, 1), gather(keys, batch.rows[i]), gather(cache.values, batch.rows[i]), window));
  }
  return at::cat(outputs);
}

}  // namespace troupe::plain
