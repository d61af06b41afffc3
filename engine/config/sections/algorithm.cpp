#include <algorithm>
#include <array>

#include <troupe/engine/config/declare.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/sections/parts.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

/// Each is its paper's, except that grpo has the token mean and the cap of verl's.
struct Preset {
  const char *name, *advantage, *loss, *aggregation;
  double clip_low = 0.2, clip_high = 0.2, ratio_cap = 0;
  bool dynamic_sampling = false;
  /// It is a fraction of rollout.max_new_tokens.
  double overlong_share = 0;
  const char *kl_estimator = "k3", *kl_in = "loss";
};

constexpr std::array presets{
    Preset{"grpo", "group_std", "clipped", "token_mean", 0.2, 0.2, 3},
    Preset{"dr_grpo", "group_mean", "clipped", "constant"},
    Preset{"dapo", "group_std", "clipped", "token_mean", 0.2, 0.28, 0, true, 0.2},
    Preset{"rloo", "leave_one_out", "clipped", "sequence_sum", 0.2, 0.2, 0, false, 0, "k1", "reward"},
    Preset{"reinforce++", "batch_std", "clipped", "sequence_mean", 0.2, 0.2, 0, false, 0, "k1", "reward"},
    Preset{"gspo", "group_std", "gspo", "sequence_mean", 3e-4, 4e-4},
    Preset{"cispo", "group_std", "cispo", "token_mean", 1, 4},
    Preset{"ppo", "gae", "clipped", "token_mean", 0.2, 0.2, 0, false, 0, "k1", "reward"},
    Preset{"distill", "none", "clipped", "token_mean"},
    Preset{"sft", "none", "likelihood", "token_mean"},
};

void fill(std::string& part, const char* value) {
  if (part.empty()) part = value;
}

template <class T>
void fill(std::optional<T>& part, std::type_identity_t<T> value) {
  part = part.value_or(value);
}

/// Checks the settings that only some algorithms have.
void check_special_parts(const RunConfig& config, const Require& require) {
  const AlgorithmConfig& algorithm = config.algorithm;
  const bool has_teacher = !parts_of(config.teacher, require).empty(), is_sft = is_supervised_learning(config);
  require(is_sft == (algorithm.loss == "likelihood"),
          R"(the loss "likelihood" and algorithm.name "sft" go only with each other)");
  require(
      !is_sft || (algorithm.advantage == "none" && algorithm.decoupled != true && algorithm.importance_mask == "none"),
      "sft samples nothing, so it has no advantages and no importance weights. Remove those keys of algorithm");
  require(!is_sft || !has_teacher,
          R"(sft trains on the rows' own completions. Remove the teacher, or set algorithm.name to "distill")");
  require(is_sft || algorithm.advantage != "none" || has_teacher || config.composition.has_stage(),
          "teacher.path is missing, and without a teacher no token has an advantage. Set it to a folder or a name on "
          "the hub");
  require(algorithm.advantage != "none" || (algorithm.dynamic_sampling != true && algorithm.overlong_tokens == 0 &&
                                            (algorithm.kl_coef == 0 || algorithm.kl_in == "loss")),
          fmt::format("rewards do not train the model under {}, so algorithm.dynamic_sampling, overlong_tokens and a "
                      "KL term in the reward cannot act. Remove them",
                      algorithm.name));
  require(
      has_critic(config) || (config.critic == RunConfig().critic && algorithm.gamma == 1 && algorithm.lambda == 1),
      R"(only the advantage "gae" has a critic, algorithm.gamma and algorithm.lambda. Remove those keys, or set algorithm.name to "ppo")");
  require(config.critic.revision.empty() || !config.critic.path.empty(), "critic.revision needs critic.path");
}

}  // namespace

std::vector<Key> keys_of(AlgorithmConfig& algorithm) {
  using namespace declare;
  std::vector<std::string> names(presets.size());
  std::ranges::transform(presets, names.begin(), &Preset::name);
  return {
      {"algorithm.name", &algorithm.name, "grpo", one_of(names), same,
       "A [preset](algorithms.md#presets), which gives each part that is unset."},
      {"algorithm.group_size", &algorithm.group_size, 8, from(1, 65536), same, "Completions per prompt."},
      {"algorithm.advantage", &algorithm.advantage, nullptr,
       one_of({"group_std", "group_mean", "leave_one_out", "batch_std", "group_mean_batch_std", "gae", "none"}), same,
       "How rewards become advantages."},
      {"algorithm.gamma", &algorithm.gamma, 1.0, from(0, 1), same,
       "Under `gae`, the discount from one of the model's tokens to the next."},
      {"algorithm.lambda", &algorithm.lambda, 1.0, from(0, 1), same,
       "Under `gae`, 1 goes by the rewards, and 0 by the critic's next value."},
      {"algorithm.loss", &algorithm.loss, nullptr, one_of({"clipped", "gspo", "cispo", "likelihood"}), same,
       "A token's loss."},
      {"algorithm.aggregation", &algorithm.aggregation, nullptr,
       one_of({"token_mean", "sequence_mean", "sequence_sum", "constant"}), same,
       "How the tokens' losses become the step's."},
      {"algorithm.clip_low", &algorithm.clip_low, nullptr, from(0), same, "The ratio is clipped at 1 minus this."},
      {"algorithm.clip_high", &algorithm.clip_high, nullptr, from(0), same, "The ratio is clipped at 1 plus this."},
      {"algorithm.ratio_cap", &algorithm.ratio_cap, nullptr, from(0), same,
       "The largest ratio that counts where the advantage is negative; 0 sets none. Not for the `cispo` loss."},
      {"algorithm.dynamic_sampling",
       &algorithm.dynamic_sampling,
       "auto",
       {.or_auto = true},
       same,
       "Drops each group of equal rewards, and samples the next prompt in its place."},
      {"algorithm.max_filtered", &algorithm.max_filtered, nullptr, from(1), may_change,
       "Stops the run if one step has to drop more groups: by default 16 times `trainer.prompts_per_step`, and at "
       "least 1,024."},
      {"algorithm.overlong_tokens", &algorithm.overlong_tokens, nullptr, from(0), same,
       "A completion is penalised for each of these last tokens of `rollout.max_new_tokens` that it uses."},
      {"algorithm.overlong_penalty", &algorithm.overlong_penalty, 1.0, from(0), same,
       "What using all of them takes from its reward."},
      {"algorithm.mask_cut_off",
       &algorithm.mask_cut_off,
       false,
       {},
       same,
       "Does not train on completions that reach `rollout.max_new_tokens`. Their rewards still count in the baseline."},
      {"algorithm.kl_coef", &algorithm.kl_coef, 0.0, from(0), same,
       "Weighs an estimate of the KL divergence from the original model."},
      {"algorithm.kl_estimator", &algorithm.kl_estimator, nullptr, one_of({"k1", "k2", "k3"}), same, "That estimate."},
      {"algorithm.kl_in", &algorithm.kl_in, nullptr, one_of({"loss", "reward"}), same,
       "Whether it is added to the loss or taken from the reward."},
      {"algorithm.entropy_coef", &algorithm.entropy_coef, 0.0, from(0), same,
       "Takes this many times a token's entropy from its loss."},
      {"algorithm.routing_replay", &algorithm.routing_replay, true, Rule{}, same,
       "The trainer sends each token to the [experts](experts.md#routing-replay) that the sampler chose."},
      {"algorithm.balance_coef", &algorithm.balance_coef, 0.0, from(0), same,
       "Weighs a [loss](experts.md#load) that evens out the load of the experts."},
      {"algorithm.decoupled",
       &algorithm.decoupled,
       "auto",
       {.or_auto = true},
       same,
       "Takes the ratio to the weights that the step starts from, and corrects for the sampler by an importance "
       "weight. `auto` does, [unless the run sets a clip or a loss of its own](algorithms.md#stale-samples)."},
      {"algorithm.importance_weight", &algorithm.importance_weight, nullptr, one_of({"none", "token", "sequence"}),
       same, "What that weight is taken over: by default `token`."},
      {"algorithm.importance_cap", &algorithm.importance_cap, nullptr, from(0), same,
       "Truncates it: by default at 2; 0 does not."},
      {"algorithm.importance_mask", &algorithm.importance_mask, "none",
       one_of({"none", "token", "sequence", "sequence_mean"}), same,
       "Leaves out the tokens or completions whose importance weight is not between the next two keys."},
      {"algorithm.mask_low", &algorithm.mask_low, 0.5, from(0, 1), same, "The lowest weight that is kept."},
      {"algorithm.mask_high", &algorithm.mask_high, 2.0, from(1), same, "The highest weight that is kept."},
  };
}

bool leaves_correction_open(const AlgorithmConfig& algorithm) {
  return !algorithm.decoupled && algorithm.importance_weight.empty() && !algorithm.importance_cap;
}

bool sets_clip(const AlgorithmConfig& given) { return given.clip_low || given.clip_high || given.ratio_cap > 0; }

std::string idle_clip_warning(const RunConfig& config) {
  if (config.algorithm.decoupled == true) {
    return "algorithm.clip_low, clip_high and ratio_cap have no effect, since with algorithm.decoupled the ratio is 1. "
           "Remove them, or set algorithm.decoupled to false and remove the importance weight";
  }
  if (staleness_in_use(config) > 0) return "";
  return "algorithm.clip_low, clip_high and ratio_cap have next to no effect, since no sample is stale and a step "
         "makes one update, so the ratio is 1 but for rounding";
}

AlgorithmConfig with_preset(const RunConfig& config) {
  AlgorithmConfig algorithm = config.algorithm;
  const auto* found = std::ranges::find(presets, algorithm.name, &Preset::name);
  ensure(found != presets.end(), "the algorithm's name is checked");
  fill(algorithm.advantage, found->advantage);
  fill(algorithm.loss, found->loss);
  fill(algorithm.aggregation, found->aggregation);
  fill(algorithm.clip_low, found->clip_low);
  fill(algorithm.clip_high, found->clip_high);
  fill(algorithm.ratio_cap, found->ratio_cap);
  fill(algorithm.dynamic_sampling, found->dynamic_sampling);
  fill(algorithm.max_filtered, std::max<std::int64_t>(1024, 16 * config.trainer.prompts_per_step));
  fill(algorithm.overlong_tokens,
       static_cast<std::int64_t>(found->overlong_share * static_cast<double>(config.rollout.max_new_tokens)));
  fill(algorithm.kl_estimator, found->kl_estimator);
  fill(algorithm.kl_in, found->kl_in);
  const bool asks_for_weight = algorithm.importance_weight != "none";
  // A clip acts only on a ratio to the sampler, so a run that sets one gets that ratio.
  const AlgorithmConfig& given = config.algorithm;
  if (algorithm.name == "sft") fill(algorithm.decoupled, false);
  fill(algorithm.decoupled, leaves_correction_open(given) ? !sets_clip(given) : asks_for_weight);
  fill(algorithm.importance_weight, algorithm.decoupled == true ? "token" : "none");
  if (algorithm.importance_weight != "none") fill(algorithm.importance_cap, 2);
  return algorithm;
}

void complete_algorithm(RunConfig& config, const Require& require) {
  const AlgorithmConfig& algorithm = config.algorithm = with_preset(config);
  require(algorithm.decoupled == true || algorithm.importance_weight == "none",
          "without algorithm.decoupled the ratio is the importance weight already. Set it to true, or remove "
          "algorithm.importance_weight");
  require(algorithm.importance_weight != "none" || !algorithm.importance_cap,
          "algorithm.importance_cap has no weight to truncate. Remove it, or set algorithm.decoupled and "
          "importance_weight");
  require(algorithm.ratio_cap == 0 || algorithm.ratio_cap > 1, "algorithm.ratio_cap must be above 1, or 0 for none");
  require(algorithm.overlong_tokens <= config.rollout.max_new_tokens,
          "algorithm.overlong_tokens are the last of rollout.max_new_tokens, and cannot be more");
  check_special_parts(config, require);
  if (algorithm.dynamic_sampling != true) return;
  require(algorithm.group_size > 1,
          "algorithm.dynamic_sampling would drop every group of one. Raise algorithm.group_size");
  require(!config.trainer.epochs || config.trainer.schedule == "constant" || config.trainer.decay_steps,
          "with algorithm.dynamic_sampling, trainer.epochs does not say how many steps the rate has to fall in. Set "
          "trainer.decay_steps");
}

}  // namespace troupe
