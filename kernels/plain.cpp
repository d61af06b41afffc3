#include <cmath>
#include <limits>
#include <vector>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include <troupe/kernels/support.hpp>

namespace troupe::plain {
namespace {

/// q [1, heads, queries, dim] over k and v [1, kv_heads, keys, dim], where the queries are the last of the keys.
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

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  const auto wide = widened(x);
  return wide.mul(wide.square().mean(-1, true).add(epsilon).rsqrt()).mul(weight).to(x.scalar_type());
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  const auto halves = gate_up.chunk(2, -1);
  return at::silu(halves[0]).mul(halves[1]);
}

at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape) {
  const auto rotated = (shape.heads + shape.kv_heads) * shape.head_dim;
  const auto halves = qkv.narrow(1, 0, rotated).unflatten(1, {-1, shape.head_dim}).chunk(2, -1);
  const auto c = cos.unsqueeze(1), s = sin.unsqueeze(1);
  const auto turned = at::cat({halves[0].mul(c).sub(halves[1].mul(s)), halves[1].mul(c).add(halves[0].mul(s))}, -1);
  return at::cat({turned.flatten(1).to(qkv.scalar_type()), qkv.slice(1, rotated)}, 1);
}

at::Tensor tree_attention(const at::Tensor& qkv, std::span<const PromptTree> trees, HeadShape shape,
                          std::int64_t window) {
  std::vector<at::Tensor> outputs;
  std::int64_t row = 0;
  const auto attend = [&](const at::Tensor& parent, std::int64_t length) {
    const auto [q, k, v] = split_heads(at::cat({parent, qkv.narrow(0, row, length)}), shape);
    outputs.push_back(causal_attention(q.slice(2, parent.size(0)), k, v, window));
    row += length;
  };
  for (const PromptTree& tree : trees) {
    const auto prompt = qkv.narrow(0, row, tree.prompt_length);
    attend(qkv.narrow(0, 0, 0), tree.prompt_length);
    for (const auto length : tree.completion_lengths) attend(prompt, length);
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

TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient, const VocabularyShard& shard) {
  const at::AutoGradMode gradients(gradient != nullptr);
  const auto x = widened(hidden).detach().requires_grad_(), matrix = widened(weight).detach().requires_grad_();
  const auto logits = x.mm(matrix.t()).div(temperature);
  const auto is_target =
      at::arange(shard.first, shard.first + weight.size(0), targets.options()).eq(targets.unsqueeze(1));
  // Per shard and row: the log of the sum of exponentials, the mean logit, and the target's logit or 0.
  const auto own = at::stack({logits.logsumexp(1), logits.softmax(1).mul(logits).sum(1), logits.mul(is_target).sum(1)});
  const auto all = shard.gather ? shard.gather(own.detach()) : own.detach().unsqueeze(0);
  const auto log_sum = all.select(1, 0).logsumexp(0), mean = all.select(1, 0).softmax(0).mul(all.select(1, 1)).sum(0);
  // Terms of value 0, through which this shard's logits get their gradient.
  const auto moved = [](const at::Tensor& term) { return term.sub(term.detach()); };
  const auto probabilities = logits.sub(log_sum.unsqueeze(1)).exp();
  const auto mass = moved(probabilities.sum(1));
  const TokenScores scores{
      all.select(1, 2).sum(0).sub(log_sum).add(moved(own[2])).sub(mass),
      log_sum.sub(mean).sub(moved(probabilities.mul(logits.detach().sub(mean.unsqueeze(1))).sum(1)))};
  if (gradient != nullptr) {
    gradient->loss(0, scores).backward();
    gradient->hidden = x.grad().to(hidden.scalar_type());
    if (gradient->weight.defined()) gradient->weight.add_(matrix.grad());
  }
  return {scores.logprob.detach(), scores.entropy.detach()};
}

}  // namespace troupe::plain
