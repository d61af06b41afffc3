#include <algorithm>
#include <cmath>

#include <troupe/engine/config/algorithm.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

/// `names` are in the order of the enumerators.
template <class Enum>
Enum named(std::string_view name, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find(names, name);
  ensure(found != names.end(), "the parts of the algorithm are checked");
  return static_cast<Enum>(found - names.begin());
}

Algorithm::Level level(std::string_view name) {
  return named<Algorithm::Level>(name, {"none", "token", "sequence", "sequence_mean"});
}

double cap(std::optional<double> given) { return given > 0 ? given.value_or(0) : HUGE_VAL; }

}  // namespace

Algorithm::Algorithm(const RunConfig& config, OwnParts own_parts) : own(std::move(own_parts)) {
  const AlgorithmConfig parts = with_preset(config);
  advantage = named<Advantage>(parts.advantage, {"group_std", "group_mean", "leave_one_out", "batch_std",
                                                 "group_mean_batch_std", "gae", "none"});
  loss = named<Loss>(parts.loss, {"clipped", "gspo", "cispo", "likelihood"});
  aggregation = named<Aggregation>(parts.aggregation, {"token_mean", "sequence_mean", "sequence_sum", "constant"});
  clip_low = parts.clip_low.value_or(0);
  clip_high = parts.clip_high.value_or(0);
  ratio_cap = cap(parts.ratio_cap);
  importance_cap = cap(parts.importance_cap);
  dynamic_sampling = parts.dynamic_sampling == true;
  mask_cut_off = parts.mask_cut_off;
  decoupled = parts.decoupled == true;
  max_filtered = parts.max_filtered.value_or(0);
  overlong_tokens = parts.overlong_tokens.value_or(0);
  max_tokens = config.rollout.max_new_tokens;
  limits_sampled_tokens = has_agent(config);
  overlong_penalty = parts.overlong_penalty;
  kl = named<Kl>(parts.kl_estimator, {"k1", "k2", "k3"});
  kl_in_loss = parts.kl_in == "loss" ? parts.kl_coef : 0;
  kl_in_reward = parts.kl_coef - kl_in_loss;
  entropy_coef = parts.entropy_coef;
  importance_weight = level(parts.importance_weight);
  importance_mask = level(parts.importance_mask);
  mask_low = parts.mask_low;
  mask_high = parts.mask_high;
  gamma = parts.gamma;
  lambda = parts.lambda;
}

bool Algorithm::normalizes_over_step() const {
  return !own.advantage && (advantage == Advantage::batch_std || advantage == Advantage::group_mean_batch_std);
}

bool Algorithm::needs_whole_sequences() const {
  return (loss == Loss::gspo && !own.loss) || importance_weight > Level::token || importance_mask > Level::token;
}

double Algorithm::divisor(std::int64_t tokens, std::int64_t samples) const {
  if (aggregation == Aggregation::token_mean) return static_cast<double>(tokens);
  return static_cast<double>(aggregation == Aggregation::constant ? samples * max_tokens : samples);
}

}  // namespace troupe
