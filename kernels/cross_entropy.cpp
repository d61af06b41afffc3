#include <cmath>
#include <vector>

#include <troupe/kernels/cpu/simd.hpp>
#include <troupe/kernels/matmul.hpp>
#include <troupe/kernels/support.hpp>

namespace troupe {
namespace {

// Each block is a pass over the weight and its gradient, so blocks are as tall as 104 MiB of logits allow.
constexpr std::int64_t max_block_logits = 26 << 20, max_block_rows = 1024;

/// One row's softmax. With s = (logit - max) * scale: the sum of exp(s), and the mean of s.
struct RowSoftmax {
  RowSoftmax() = default;

  RowSoftmax(const float* logits, std::int64_t count, float scale) : max(cpu::maximum(logits, count)) {
    // Short fp32 sums go into doubles.
    constexpr std::int64_t piece = 2048;
    for (std::int64_t i = 0; i < count; i += piece) {
      const cpu::ExpSums sums = cpu::exp_sums(logits + i, std::min(piece, count - i), max, scale);
      sum += sums.plain;
      mean += sums.weighted;
    }
    mean /= sum;
  }

  float max = 0;
  double sum = 0, mean = 0;
};

/// The logits of some rows.
class Block {
 public:
  Block(const at::Tensor& logits, const std::int64_t* targets, double temperature)
      : logits_(logits.data_ptr<float>()),
        targets_(targets),
        width_(logits.size(1)),
        scale_(static_cast<float>(1 / temperature)),
        rows_(logits.size(0)) {}

  void score(const TokenScores& out) {
    auto *logprob = out.logprob.data_ptr<float>(), *entropy = out.entropy.data_ptr<float>();
    parallel_rows(std::ssize(rows_), width_, [&](std::int64_t i) {
      const float* logits = logits_ + i * width_;
      const RowSoftmax& row = rows_[i] = {logits, width_, scale_};
      logprob[i] =
          static_cast<float>((static_cast<double>(logits[targets_[i]]) - row.max) * scale_ - std::log(row.sum));
      entropy[i] = static_cast<float>(std::log(row.sum) - row.mean);
    });
  }

  /// With p = exp(s) / sum: d logprob / ds = onehot - p, and d entropy / ds = -p * (s - mean of s).
  void become_gradient(const TokenScores& gradient) {
    const auto dlogprob = gradient.logprob.accessor<float, 1>(), dentropy = gradient.entropy.accessor<float, 1>();
    parallel_rows(std::ssize(rows_), width_, [&](std::int64_t i) {
      float* logits = logits_ + i * width_;
      const RowSoftmax& row = rows_[i];
      const double factor = scale_ / row.sum;
      cpu::exp_affine(logits, width_, row.max, scale_,
                      static_cast<float>(factor * (dentropy[i] * row.mean - dlogprob[i])),
                      static_cast<float>(-factor * dentropy[i]));
      logits[targets_[i]] += scale_ * dlogprob[i];
    });
  }

 private:
  float* logits_;
  const std::int64_t* targets_;
  std::int64_t width_;
  float scale_;
  std::vector<RowSoftmax> rows_;
};

TokenScores gradient_of(const RowLoss& loss, std::int64_t first, const TokenScores& scores) {
  const at::AutoGradMode gradients(true);
  const TokenScores leaves{scores.logprob.detach().requires_grad_(), scores.entropy.detach().requires_grad_()};
  for (const at::Tensor& leaf : {leaves.logprob, leaves.entropy}) leaf.mutable_grad() = at::zeros_like(leaf);
  loss(first, leaves).backward();
  return {leaves.logprob.grad(), leaves.entropy.grad()};
}

}  // namespace

TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, const RowLoss& loss) {
  const std::int64_t rows = hidden.size(0), vocabulary = weight.size(0);
  TORCH_CHECK(temperature > 0, "linear_cross_entropy needs a temperature above 0, got ", temperature);
  TORCH_CHECK(targets.dim() == 1 && targets.size(0) == rows && targets.is_contiguous(), "linear_cross_entropy needs ",
              rows, " targets, got ", targets.sizes());
  if (!has_cpu_kernels(hidden)) return plain::linear_cross_entropy(hidden, weight, targets, temperature, loss);
  TORCH_CHECK(!targets.lt(0).logical_or(targets.ge(vocabulary)).any().item<bool>(),
              "linear_cross_entropy needs targets in [0, ", vocabulary, ")");

  const at::NoGradGuard by_hand;
  const TokenScores scores{at::empty({rows}, hidden.options()), at::empty({rows}, hidden.options())};
  const std::int64_t max_rows = std::clamp<std::int64_t>(max_block_logits / vocabulary, 1, max_block_rows);
  const std::int64_t blocks = std::max<std::int64_t>(1, (rows + max_rows - 1) / max_rows);
  const std::int64_t block_rows = (rows + blocks - 1) / blocks;
  auto buffer = at::empty({block_rows, vocabulary}, hidden.options());
  const auto dhidden = loss ? at::empty_like(hidden) : at::Tensor();
  const auto dweight = loss ? std::optional<WeightGradient>(weight) : std::nullopt;

  for (std::int64_t first = 0; first < rows; first += block_rows) {
    const auto part = [&](const at::Tensor& all) { return all.slice(0, first, first + block_rows); };
    const auto logits = buffer.slice(0, 0, rows - first);
    matmul_into(logits, part(hidden), weight.t());
    Block block(logits, targets.const_data_ptr<std::int64_t>() + first, temperature);
    const TokenScores block_scores{part(scores.logprob), part(scores.entropy)};
    block.score(block_scores);
    if (!dweight) continue;
    block.become_gradient(gradient_of(loss, first, block_scores));
    matmul_into(part(dhidden), logits, weight);
    matmul_into(dweight->sum, logits.t(), part(hidden), /*accumulate=*/true);
  }
  buffer.reset();
  if (dweight && dweight->returned.defined()) weight.backward(dweight->returned);
  if (dweight) hidden.backward(dhidden);
  return scores;
}

}  // namespace troupe
