#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

/// These ops compute the output layer, fused with the softmax over the vocabulary.
namespace troupe {

struct TokenScores {
  at::Tensor logprob, entropy;  // [rows]
};

/// The loss of some consecutive rows, from `first` on, as a differentiable scalar of their scores.
using RowLoss = std::function<at::Tensor(std::int64_t first, const TokenScores& scores)>;

/// Makes linear_cross_entropy a backward pass too.
struct HeadGradient {
  RowLoss loss;
  /// The weight's gradient is added to this, unless it is undefined.
  at::Tensor weight;
  /// The op sets it to the gradient of the hidden states. With a shard of the vocabulary, it is this shard's term of
  /// the sum.
  at::Tensor hidden;
};

/// The tokens that a weight's rows stand for, where each of several ranks has a shard of the vocabulary.
struct VocabularyShard {
  std::int64_t first = 0;
  /// The largest shard has this many rows. All ranks work out the same blocks from it.
  std::int64_t largest = 0;
  /// It stacks each rank's tensor. It is empty if there is only one rank.
  std::function<at::Tensor(const at::Tensor&)> gather;
};

/// Returns the float32 logits of the rows from `first` on, which have these hidden states. The op overwrites them.
using LogitSource = std::function<at::Tensor(std::int64_t first, const at::Tensor& hidden)>;

/// Returns the log-prob of each row's target, and the entropy, under softmax(hidden * transpose(weight) / temperature),
/// in at least float32 and without autograd. Logits exist only for a bounded block of rows at a time.
///
/// Given a `gradient`, each block's logits turn into their own gradient while they are at hand, which spares computing
/// them again: a quarter of the work. A GPU does compute them again, by slices of the vocabulary, and takes the
/// targets' range on trust. `use_tma` allows the Hopper kernel. The CPU takes its logits from `source`, if that is set.
TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient = nullptr,
                                 const VocabularyShard& shard = {}, bool use_tma = true,
                                 const LogitSource& source = {});

/// Returns the number of rows whose logits linear_cross_entropy() holds at once on the CPU.
std::int64_t logit_block_rows(std::int64_t rows, std::int64_t vocabulary);

/// Returns the gradient of `loss` at these scores.
TokenScores gradient_of(const RowLoss& loss, std::int64_t first, const TokenScores& scores);

namespace plain {

TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient = nullptr,
                                 const VocabularyShard& shard = {});

}  // namespace plain

namespace gpu {

struct HeadOptions {
  enum class Method : std::uint8_t {
    /// The Hopper kernel keeps the logits in registers.
    tiles,
    /// The Hopper kernel takes tiles of 128 x 192 in place of 64 x 256. Only the benchmark asks for it.
    tall_tiles,
    /// cuBLAS writes the logits of a slice of the vocabulary, and kernels reduce them.
    slices,
    /// cuBLAS writes the logits of a slice of the vocabulary, and ATen reduces them.
    plain,
  };

  Method method = Method::slices;
  /// At most this many logits, or their gradients, are in memory at once.
  std::int64_t slice_values = 64 << 20;
  /// One launch of the Hopper kernel takes this many bytes of hidden states, which should stay in L2.
  std::int64_t band_bytes = 20 << 20;
};

/// Returns the fastest method that may run.
HeadOptions::Method head_method(const at::Tensor& hidden, const at::Tensor& weight, bool use_tma);
/// The methods exchange the same numbers among shards, so they may differ from rank to rank.
TokenScores linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& targets,
                                 double temperature, HeadGradient* gradient, const VocabularyShard& shard,
                                 const HeadOptions& options);

}  // namespace gpu
}  // namespace troupe
