#include <algorithm>

#include <ATen/ops/stack.h>

#include <troupe/models/decoder.hpp>
#include <troupe/models/forest_sequences.hpp>
#include <troupe/models/heads/vocabulary.hpp>

namespace troupe {
namespace {

/// Returns a loss that has these slopes, and can be taken a few rows at a time.
RowLoss linear_loss(TokenScores slopes) {
  return [slopes = std::move(slopes)](std::int64_t first, const TokenScores& rows) {
    const auto part = [&](const at::Tensor& all) { return all.narrow(0, first, rows.logprob.size(0)); };
    return rows.logprob.mul(part(slopes.logprob)).add(rows.entropy.mul(part(slopes.entropy))).sum();
  };
}

VocabularyShard shard_of(const ModelSpec& spec, Collectives* group) {
  if (group == nullptr) return {};
  const auto gather = [group, count = spec.tp_rank.count](const at::Tensor& own) {
    const auto all = std::make_shared<at::Tensor>(at::stack(std::vector(count, own)));
    group->wait(group->start_gather({static_cast<std::byte*>(all->data_ptr()), all->nbytes()}, all));
    return *all;
  };
  return {spec.tp_rank.first(spec.vocabulary), spec.tp_rank.largest(spec.vocabulary), gather};
}

}  // namespace

TokenScores score_tokens(const Parameters& parameters, const Forest& forest, const Targets& targets,
                         const VocabularyHead& head, const PassOptions& options) {
  const c10::NoGradGuard by_hand;
  const ModelSpec& spec = parameters.spec();
  const bool trains = options.gradients != nullptr;
  TORCH_CHECK(trains == (head.loss != nullptr), "score_tokens needs both a loss and gradients, or neither");
  TORCH_CHECK(std::ranges::all_of(targets.tokens, [&](std::int64_t id) { return id >= 0 && id < spec.vocabulary; }),
              "score_tokens needs targets in [0, ", spec.vocabulary, ")");
  const DeviceInput input = input_of(parameters, forest, targets.rows);
  const at::Tensor tokens = indices_on(parameters.device(), targets.tokens);
  ForestSequences sequences(forest);
  Decoder decoder(parameters, input, sequences, options);
  at::Tensor hidden = decoder.forward();

  HeadGradient gradient{head.loss, trains ? (*options.gradients)[spec.output] : at::Tensor()};
  const auto score = [&](HeadGradient* wanted) {
    return linear_cross_entropy(hidden, parameters.tensors()[spec.output], tokens, head.temperature, wanted,
                                shard_of(spec, options.tp_group), head.use_tma);
  };
  const std::int64_t rows = hidden.size(0);
  if (head.loss_needs_all_rows && hidden.is_cpu() &&
      logit_block_rows(rows, spec.tp_rank.largest(spec.vocabulary)) < rows) {
    gradient.loss = linear_loss(gradient_of(head.loss, 0, score(nullptr)));
  }
  TokenScores scores = score(trains ? &gradient : nullptr);
  hidden.reset();
  gradient.weight.reset();
  decoder.finish(std::move(gradient.hidden));
  return scores;
}

}  // namespace troupe
