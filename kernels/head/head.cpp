#include <cmath>
#include <limits>
#include <vector>

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros_like.h>

#include <troupe/io/arithmetic.hpp>
#include <troupe/kernels/cpu/softmax.hpp>
#include <troupe/kernels/head/head.hpp>
#include <troupe/kernels/matmul/matmul.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

/// One row's softmax over some of its logits. With s = (logit - max) * scale, it holds the sums of exp(s) and of s *
/// exp(s).
struct RowSoftmax {
  RowSoftmax() = default;

  RowSoftmax(const float* logits, std::int64_t count, float scale) : max(cpu::maximum(logits, count)) {
    // Short fp32 sums go into doubles.
    constexpr std::int64_t piece = 2048;
    for (std::int64_t i = 0; i < count; i += piece) {
      const cpu::ExpSums sums = cpu::exp_sums(logits + i, std::min(piece, count - i), static_cast<float>(max), scale);
      sum += sums.plain;
      weighted += sums.weighted;
    }
  }

  /// Adds the terms of other logits, none of which is above `max`.
  void add(const RowSoftmax& other, float scale) {
    target += other.target;
    if (other.sum == 0) return;
    const double shift = (other.max - max) * scale, factor = std::exp(shift);
    sum += factor * other.sum;
    weighted += factor * (other.weighted + shift * other.sum);
  }

  double max = -std::numeric_limits<double>::infinity(), sum = 0, weighted = 0;
  /// This is the target's logit, or 0 if it is not among these.
  double target = 0;
};

/// The logits of some rows.
class LogitBlock {
 public:
  LogitBlock(const at::Tensor& logits, const std::int64_t* targets, double temperature, const VocabularyShard& shard)
      : logits_(logits.data_ptr<float>()),
        targets_(targets),
        width_(logits.size(1)),
        scale_(static_cast<float>(1 / temperature)),
        shard_(shard),
        rows_(logits.size(0)) {}

  void score(const TokenScores& out) {
    parallel_rows(std::ssize(rows_), width_, [&](std::int64_t i) {
      rows_[i] = {logits_ + i * width_, width_, scale_};
      if (const float* target = target_of(i)) rows_[i].target = *target;
    });
    if (shard_.gather) merge_shards();
    auto *logprob = out.logprob.data_ptr<float>(), *entropy = out.entropy.data_ptr<float>();
    for (const RowSoftmax& row : rows_) {
      *logprob++ = static_cast<float>((row.target - row.max) * scale_ - std::log(row.sum));
      *entropy++ = static_cast<float>(std::log(row.sum) - row.weighted / row.sum);
    }
  }

  /// With p = exp(s) / sum: d logprob / ds = onehot - p, and d entropy / ds = -p * (s - mean of s).
  void become_gradient(const TokenScores& gradient) {
    const auto dlogprob = gradient.logprob.accessor<float, 1>(), dentropy = gradient.entropy.accessor<float, 1>();
    parallel_rows(std::ssize(rows_), width_, [&](std::int64_t i) {
      const RowSoftmax& row = rows_[i];
      const double factor = scale_ / row.sum;
      cpu::exp_affine(logits_ + i * width_, width_, static_cast<float>(row.max), scale_,
                      static_cast<float>(factor * (dentropy[i] * row.weighted / row.sum - dlogprob[i])),
                      static_cast<float>(-factor * dentropy[i]));
      if (float* target = target_of(i)) *target += scale_ * dlogprob[i];
    });
  }

 private:
  /// Returns the address of the row's target logit, or null if another shard has it.
  float* target_of(std::int64_t row) const {
    const std::int64_t column = targets_[row] - shard_.first;
    return column >= 0 && column < width_ ? logits_ + row * width_ + column : nullptr;
  }

  /// Merges in the order of the shards, so that each gets the same bits.
  void merge_shards() {
    constexpr auto fields = static_cast<std::int64_t>(sizeof(RowSoftmax) / sizeof(double));
    const at::Tensor all = shard_.gather(at::from_blob(rows_.data(), {std::ssize(rows_), fields}, at::kDouble));
    const auto* parts = static_cast<const RowSoftmax*>(all.const_data_ptr());
    const std::size_t count = rows_.size(), end = all.size(0) * count;
    for (std::size_t i = 0; i < count; ++i) {
      RowSoftmax& row = rows_[i] = {};
      for (std::size_t part = i; part < end; part += count) row.max = std::max(row.max, parts[part].max);
      for (std::size_t part = i; part < end; part += count) row.add(parts[part], scale_);
    }
  }

  float* logits_;
  const std::int64_t* targets_;
  std::int64_t width_;
  float scale_;
  const VocabularyShard& shard_;
  std::vector<RowSoftmax> rows_;
};

}  // namespace

TokenScores gradient_of(const RowLoss& loss, std::int64_t first, const TokenScores& scores) {
  const at::AutoGradMode gradients(true);
  const TokenScores leaves{scores.logprob.detach().requires_grad_(), scores.entropy.detach().requires_grad_()};
  for (const at::Tensor& leaf : {leaves.logprob, leaves.entropy}) leaf.mutable_grad() = at::zeros_like(leaf);
  loss(first, leaves).backward();
  return {leaves.logprob.grad(), leaves.entropy.grad()};
}

std::int64_t logit_block_rows(std::int64_t rows, std::int64_t vocabulary) {
  // Each block is a pass over the weight and its gradient, so blocks are as tall as 104 MiB of logits allow.
  constexpr std::int64_t max_logits = 26 << 20, max_rows = 1024;
  const std::int64_t limit = std::clamp<std::int64_t>(max_logits / vocabulary, 1, max_rows);
  const std::int64_t blocks = std::max<std::int64_t>(1, divide_up(rows, limit));
  return divide_up(rows, blocks);
}

TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient, const VocabularyShard& shard, bool use_tma,
                                 const LogitSource& source) {
  const std::int64_t rows = hidden.size(0), vocabulary = weight.size(0);
  TORCH_CHECK(temperature > 0, "linear_cross_entropy needs a temperature above 0, got ", temperature);
  TORCH_CHECK(targets.dim() == 1 && targets.size(0) == rows && targets.is_contiguous(), "linear_cross_entropy needs ",
              rows, " targets, got ", targets.sizes());
  // On a GPU even the plain method goes by slices, since the whole logits may not fit.
  if (!hidden.is_cpu()) {
    return gpu::linear_cross_entropy(hidden, weight, targets, temperature, gradient, shard,
                                     {gpu::head_method(hidden, weight, use_tma)});
  }
  if (choose(gpu::Op::sliced_head, hidden.options()) == Implementation::plain)
    return plain::linear_cross_entropy(hidden, weight, targets, temperature, gradient, shard);
  TORCH_CHECK(shard.gather || !targets.lt(0).logical_or(targets.ge(vocabulary)).any().item<bool>(),
              "linear_cross_entropy needs targets in [0, ", vocabulary, ")");

  const at::NoGradGuard by_hand;
  const TokenScores scores{at::empty({rows}, at::kFloat), at::empty({rows}, at::kFloat)};
  const std::int64_t block_rows = logit_block_rows(rows, std::max(vocabulary, shard.largest));
  const auto buffer = at::empty({source ? 0 : block_rows, vocabulary}, at::kFloat);
  if (gradient != nullptr) gradient->hidden = at::empty_like(hidden);

  for (std::int64_t first = 0; first < rows; first += block_rows) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, first, first + block_rows); };
    const auto logits = source ? source(first, part(hidden)) : buffer.slice(0, 0, rows - first);
    if (!source) matmul_into(logits, part(hidden), weight.t());
    LogitBlock block(logits, targets.const_data_ptr<std::int64_t>() + first, temperature, shard);
    const TokenScores block_scores{part(scores.logprob), part(scores.entropy)};
    block.score(block_scores);
    if (gradient == nullptr) continue;
    block.become_gradient(gradient_of(gradient->loss, first, block_scores));
    // A processor that multiplies bfloat16 gets the gradient in that, as a GPU does. Any other would only widen it
    // again.
    const auto dlogits = multiplies_bfloat16() ? logits.to(weight.scalar_type()) : logits;
    const auto dhidden = at::empty({logits.size(0), hidden.size(1)}, at::kFloat);
    matmul_into(dhidden, dlogits, weight);
    part(gradient->hidden).copy_(dhidden);
    if (gradient->weight.defined()) matmul_into(gradient->weight, dlogits.t(), part(hidden), /*accumulate=*/true);
  }
  return scores;
}

}  // namespace troupe
