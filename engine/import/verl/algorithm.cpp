#include <algorithm>

#include <troupe/engine/import/verl/sections.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/yaml.hpp>

namespace troupe::verl {
namespace {

/// verl writes a range as "0.5_2.0". A number alone is its upper end.
std::pair<std::optional<double>, double> range_of(const PeerSetting& setting) {
  const std::string text = setting.text();
  const auto number = [&](const std::string& part) { return PeerSetting{setting.name, typed_scalar(part)}.number(); };
  const std::size_t joint = text.find('_');
  if (joint == std::string::npos) return {std::nullopt, number(text)};
  return {number(text.substr(0, joint)), number(text.substr(joint + 1))};
}

/// Returns whether only the teachers train the model.
bool translate_teachers(Translation& t) {
  const PeerSetting enabled = t.take({"distillation.enabled"});
  if (!enabled.flag()) {
    t.take({"distillation.*"});
    return false;
  }
  const auto loss = [&](const char* name, const Json& fallback) {
    return t.take({std::string("distillation.distillation_loss.") + name}, fallback);
  };
  const PeerSetting mode = loss("loss_mode", "k3"), as_advantage = loss("use_policy_gradient", false),
                    rewards = loss("use_task_rewards", true), weight = loss("distillation_loss_coef", 1);
  // The gradient of k2 is the policy gradient of k1.
  const std::string estimator = mode.text();
  const bool is_ours =
      as_advantage.flag() ? estimator == "k1" || estimator == "kl" : estimator == "k2" || estimator == "mse";
  for (const PeerSetting& setting : {mode, as_advantage}) t.drop(setting, "Troupe distils in this way.");
  if (!is_ours) t.miss(mode, "Troupe distils by k1 with use_policy_gradient, and the run file does that instead.");
  if (estimator != "forward_kl_topk") loss("log_prob_min_clamp", {});
  loss("topk", {});
  if (rewards.flag()) t.carry("teacher.weight", weight.value, {weight, rewards, enabled});

  const PeerSetting nodes = t.take({"distillation.nnodes"}, 1), gpus = t.take({"distillation.n_gpus_per_node"}, 8);
  const std::string prefix = "distillation.teacher_models";
  std::vector<std::string> names;
  for (const auto& [name, value] : t.job().settings.items()) {
    if (name.starts_with(prefix + '.') && name.ends_with(".model_path") && !value.is_null())
      names.push_back(name.substr(0, name.rfind('.') + 1));
  }
  if (names.empty()) t.miss(enabled, "The job names no teacher. Set teacher.path.");
  if (names.size() > 1) std::erase(names, prefix + ".teacher_model.");
  Json parts = Json::array();
  PeerSetting all{prefix};
  for (const std::string& name : names) {
    const PeerSetting path = t.take({name + "model_path"}), key = t.take({name + "key"}),
                      replicas = t.take({name + "num_replicas"}, 0),
                      split = t.take({name + "inference.tensor_model_parallel_size"}, 2);
    if (split.count() > 1) t.miss(split, "Each copy of a teacher must fit one device.");
    const std::int64_t copies = replicas.whole() > 0
                                    ? replicas.whole()
                                    : std::max<std::int64_t>(1, nodes.whole() * gpus.whole() / split.count());
    if (names.size() == 1) {
      t.carry("teacher.path", t.model_of(path.text()), {path});
      t.carry("teacher.workers", copies, {gpus, nodes, replicas});
      continue;
    }
    parts.push_back({{"path", t.model_of(path.text())}, {"data_source", key.text()}, {"workers", copies}});
    for (const PeerSetting& setting : {path, key, replicas})
      std::ranges::copy(setting.given, std::back_inserter(all.given));
  }
  if (!parts.empty()) t.carry("teacher.parts", parts, {all});
  if (!rewards.flag()) t.carry("algorithm.name", "distill", {enabled, rewards});
  return !rewards.flag();
}

void translate_critic(Translation& t, const Batches& batches) {
  t.carry("algorithm.gamma", t.take({"algorithm.gamma"}));
  t.carry("algorithm.lambda", t.take({"algorithm.lam"}));
  if (const PeerSetting path = t.take({"critic.model.path"}); path.is_set())
    t.carry("critic.path", t.model_of(path.text()), {path});
  t.carry("critic.learning_rate", t.take({"critic.optim.lr"}));
  t.carry("critic.clip", t.take({"critic.cliprange_value"}));
  t.carry("critic.epochs", t.take({"critic.ppo_epochs"}));
  compare_critic_with_actor(t, batches);
}

void translate_advantage(Translation& t, const Batches& batches, const PeerSetting& estimator,
                         const PeerSetting& samples) {
  const std::string name = estimator.text();
  t.carry_choice("algorithm.name", estimator,
                 {{"gae", "ppo"},
                  {"grpo", "grpo"},
                  {"grpo_vectorized", "grpo"},
                  {"rloo", "rloo"},
                  {"rloo_vectorized", "rloo"},
                  {"reinforce_plus_plus", "reinforce++"},
                  {"reinforce_plus_plus_baseline", "reinforce++"}});
  if (name == "gae") return translate_critic(t, batches);
  if (name.starts_with("grpo")) {
    const PeerSetting scales = t.take({"algorithm.norm_adv_by_std_in_grpo"}, true);
    t.carry("algorithm.advantage", scales.flag() ? (scales.given.empty() ? Json() : "group_std") : "group_mean",
            {scales});
  }
  if (name == "reinforce_plus_plus_baseline") t.carry("algorithm.advantage", "group_mean_batch_std", {estimator});
  if (name == "reinforce_plus_plus") {
    const PeerSetting gamma = t.take({"algorithm.gamma"}, 1);
    if (gamma.number() != 1) t.miss(gamma, "Only PPO has a discount.");
  } else if (samples.count() == 1) {
    t.miss(samples, "A group of one has no advantage here. Raise algorithm.group_size.");
  }
}

void translate_critic_warmup(Translation& t, const Batches& batches, bool has_critic) {
  // verl counts its steps from 1, and trains the actor in this one already.
  const PeerSetting warmup = t.take({"trainer.critic_warmup"}, 0);
  if (warmup.whole() <= 1) return;
  has_critic ? t.carry("critic.warmup_steps", (warmup.whole() - 1) * batches.updates, {warmup})
             : t.miss(warmup, "Without a critic, the model trains from the first step.");
}

void translate_kl(Translation& t) {
  const PeerSetting in_loss = t.take({actor("use_kl_loss")}), loss_weight = t.take({actor("kl_loss_coef")}, 0.001),
                    loss_kind = t.take({actor("kl_loss_type")}, "low_var_kl");
  const PeerSetting in_reward = t.take({"algorithm.use_kl_in_reward"}),
                    reward_weight = t.take({"algorithm.kl_ctrl.kl_coef"}, 0.001),
                    reward_kind = t.take({"algorithm.kl_penalty"}, "kl");
  if (!in_loss.flag() && !in_reward.flag()) return;
  if (in_loss.flag() && in_reward.flag())
    t.miss(in_reward, "A run has one KL term, and this one keeps that of the loss.");
  t.carry("algorithm.kl_in", in_loss.flag() ? "loss" : "reward", {in_loss.flag() ? in_loss : in_reward});
  t.carry("algorithm.kl_coef", in_loss.flag() ? loss_weight : reward_weight);
  std::map<std::string, Json> estimators{{"kl", "k1"}, {"k1", "k1"},         {"mse", "k2"},
                                         {"k2", "k2"}, {"low_var_kl", "k3"}, {"k3", "k3"}};
  // With a plus, an estimator has the gradient of k2.
  for (const auto& [name, ours] : std::map(estimators)) estimators[name + '+'] = in_loss.flag() ? "k2" : ours;
  t.carry_choice("algorithm.kl_estimator", in_loss.flag() ? loss_kind : reward_kind, estimators);
}

/// Returns whether the job has an importance weight.
bool translate_correction(Translation& t, const Batches& batches, bool bypasses) {
  const auto take = [&](const char* name, const Json& fallback = nullptr) {
    return t.take({std::string("algorithm.rollout_correction.") + name}, fallback);
  };
  const PeerSetting mask = take("rollout_rs"), range = take("rollout_rs_threshold", 2), weight = take("rollout_is"),
                    cap = take("rollout_is_threshold", 2);
  if (mask.is_set() && batches.updates > 1 && !bypasses) {
    t.miss(mask,
           "verl masks by the sampler's error alone. With several mini-batches, algorithm.importance_mask would also "
           "count the batch's earlier updates, so the run has no mask.");
  } else if (mask.is_set()) {
    const std::map<std::string, Json> levels{
        {"token_k1", "token"}, {"seq_sum_k1", "sequence"}, {"seq_mean_k1", "sequence_mean"}};
    t.carry_choice("algorithm.importance_mask", mask, levels);
    if (levels.contains(mask.text())) {
      if (bypasses && t.take({"trainer.use_v1"}, true).flag())
        assume_meant(t, mask, "masks nothing in bypass mode under its default trainer");
      // verl's k1 is the log of the inverse weight.
      const auto [low, high] = range_of(range);
      t.carry("algorithm.mask_low", 1 / high, {range});
      t.carry("algorithm.mask_high", low ? std::min(1e9, 1 / *low) : high, {range});
    }
  }
  if (!weight.is_set() || bypasses) return false;
  t.carry_choice("algorithm.importance_weight", weight, {{"token", "token"}, {"sequence", "sequence"}});
  const auto [low, high] = range_of(cap);
  t.carry("algorithm.importance_cap", high, {cap});
  if (low)
    t.miss(
        cap,
        "The weight is truncated at the upper end, where verl masks outside the range. See algorithm.importance_mask.");
  return true;
}

/// verl takes the ratio to the weights that sampled the batch. With one update it is 1, and nothing is clipped.
void translate_clip(Translation& t, const Batches& batches, const PeerSetting& loss) {
  const PeerSetting both = t.take({actor("clip_ratio")}, 0.2), cap = t.take({actor("clip_ratio_c")}, 3);
  const auto side = [&](const char* name) {
    const PeerSetting own = t.take_or_null(actor(name), 0.2);
    return own.is_set() ? own : both;
  };
  const PeerSetting low = side("clip_ratio_low"), high = side("clip_ratio_high");
  const PeerSetting bypasses = t.take({"algorithm.rollout_correction.bypass_mode"});
  const bool has_weight = translate_correction(t, batches, bypasses.flag()),
             is_on_policy = batches.updates == 1 && !bypasses.flag();
  t.carry("algorithm.decoupled", has_weight || is_on_policy, {batches.mini_batch, batches.prompts, bypasses});
  if (is_on_policy && !has_weight)
    t.carry("algorithm.importance_weight", "none", {batches.mini_batch, batches.prompts});
  if (!has_weight && !is_on_policy) {
    t.carry("algorithm.clip_low", low);
    t.carry("algorithm.clip_high", high);
    t.carry("algorithm.ratio_cap", loss.text() == "vanilla" ? cap.value : Json(0),
            {loss.text() == "vanilla" ? cap : loss});
    return;
  }
  for (const PeerSetting& setting : {both, low, high, cap})
    t.drop(setting, "With one update for each batch, the ratio is 1.");
  if (is_on_policy) return;
  for (const PeerSetting& setting : {low, high})
    t.miss(setting, "A run has an importance weight or a clip, and this one keeps the weight.");
}

void translate_routing_replay(Translation& t) {
  t.take({rollout("enable_rollout_routing_replay")});
  const PeerSetting mode = t.take({actor("router_replay.mode"), actor("*.router_replay.mode")}, "disabled");
  t.carry_choice("algorithm.routing_replay", mode, {{"disabled", false}, {"R3", true}});
  if (mode.text() == "R3" && mode.name != actor("") + engine_of(t) + ".router_replay.mode")
    assume_meant(t, mode, "reads it only below the job's engine, and only for Megatron and VeOmni");
}

}  // namespace

void translate_algorithm(Translation& t, const Batches& batches) {
  const PeerSetting estimator = t.take({"algorithm.adv_estimator"}, "gae"), samples = t.take({rollout("n")}, 1),
                    loss = t.take({actor("policy_loss.loss_mode")}, "vanilla");
  t.carry("algorithm.group_size", samples);
  const bool only_distils = translate_teachers(t), has_critic = !only_distils && estimator.text() == "gae";
  if (!only_distils) translate_advantage(t, batches, estimator, samples);
  translate_critic_warmup(t, batches, has_critic);
  // These have no effect unless the job's estimator has read them.
  t.take({"algorithm.gamma", "algorithm.lam", "algorithm.norm_adv_by_std_in_grpo"});
  if (!has_critic) t.take({"critic.*"});
  if (!loss.given.empty())
    t.carry_choice("algorithm.loss", loss, {{"vanilla", "clipped"}, {"gspo", "gspo"}, {"cispo", "cispo"}});
  const PeerSetting mode = aggregation(t);
  if (loss.text() != "gspo")
    t.carry_choice("algorithm.aggregation", mode,
                   {{"token-mean", "token_mean"},
                    {"seq-mean-token-mean", "sequence_mean"},
                    {"seq-mean-token-sum", "sequence_sum"},
                    {"seq-mean-token-sum-norm", "constant"}});
  // verl's GSPO has this mean, whatever loss_agg_mode says.
  if (loss.text() == "gspo") t.carry("algorithm.aggregation", "sequence_mean", {loss});
  translate_clip(t, batches, loss);
  translate_kl(t);
  t.carry("algorithm.entropy_coef", t.take({actor("entropy_coeff")}));
  const PeerSetting filters = t.take({"algorithm.filter_groups.enable"}),
                    metric = t.take({"algorithm.filter_groups.metric"}, "score");
  t.carry("algorithm.dynamic_sampling", filters);
  if (filters.flag() && metric.text() != "score" && !metric.text().ends_with("reward"))
    t.miss(metric, "Groups are filtered by their rewards, and by no other figure.");
  translate_routing_replay(t);
}

}  // namespace troupe::verl
