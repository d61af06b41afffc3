#include <algorithm>

#include <ATen/ops/empty.h>

#include <troupe/models/forest_pass.hpp>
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
  const auto gather = [group](const at::Tensor& own) { return all_gather(*group, own); };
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
  ForestPass pass(parameters, forest, targets.rows, options);
  const at::Tensor tokens = pass.own_part(indices_on(parameters.device(), targets.tokens));
  at::Tensor hidden = pass.forward();
  const std::int64_t rows = hidden.size(0);

  const LogitSource source = [&](std::int64_t first, const at::Tensor& block) {
    return options.around_linear(spec.output, first, block, std::bind_front(&Parameters::logits, &parameters));
  };
  const auto score = [&](HeadGradient* wanted) {
    const at::Tensor none = at::empty({0}, hidden.options().dtype(at::kFloat));
    if (rows == 0 && wanted != nullptr) wanted->hidden = hidden;
    const TokenScores own = rows == 0 ? TokenScores{none, none}
                                      : linear_cross_entropy(hidden, parameters.tensors()[spec.output], tokens,
                                                             head.temperature, wanted, shard_of(spec, options.tp_group),
                                                             head.use_tma, options.around_linear ? source : nullptr);
    return TokenScores{pass.gather(own.logprob), pass.gather(own.entropy)};
  };
  const bool sees_all_rows =
      !pass.is_split() && (!hidden.is_cpu() || logit_block_rows(rows, spec.tp_rank.largest(spec.vocabulary)) >= rows);
  const RowLoss loss =
      head.loss_needs_all_rows && !sees_all_rows ? linear_loss(gradient_of(head.loss, 0, score(nullptr))) : head.loss;
  HeadGradient gradient{[&](std::int64_t first, const TokenScores& own) { return loss(pass.first() + first, own); },
                        trains ? (*options.gradients)[spec.output] : at::Tensor()};
  TokenScores scores = score(trains ? &gradient : nullptr);
  hidden.reset();
  gradient.weight.reset();
  pass.finish(std::move(gradient.hidden));
  return scores;
}

}  // namespace troupe
