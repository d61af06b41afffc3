#pragma once

#include <troupe/kernels/head/head.hpp>
#include <troupe/models/forest.hpp>
#include <troupe/models/pass.hpp>

/// A head turns the Decoder's hidden states into scores, and a loss of those into their gradient. This one is the
/// output layer over the vocabulary. Tensor-parallel ranks exchange four numbers for each token's log-prob, and never
/// logits.
namespace troupe {

/// The tokens to score in a forest. Each of `rows` predicts the token at the same place in `tokens`.
struct Targets {
  std::vector<std::int64_t> rows, tokens;
};

struct VocabularyHead {
  double temperature = 1;
  /// It is set exactly if the pass has gradients.
  RowLoss loss;
  /// If it is set, the loss is called once, for all rows. On a CPU, or with context-parallel ranks, that can cost a
  /// second forward pass over the output layer.
  bool loss_needs_all_rows = false;
  /// It allows the Hopper kernel.
  bool use_tma = true;
};

/// Runs the model over a forest, and returns the scores of the targets. With a loss, it runs the backward pass too.
TokenScores score_tokens(const Parameters& parameters, const Forest& forest, const Targets& targets,
                         const VocabularyHead& head = {}, const PassOptions& options = {});

}  // namespace troupe
