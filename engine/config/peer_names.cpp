#include <algorithm>
#include <array>
#include <ranges>
#include <string>

#include <troupe/engine/config/peer_names.hpp>

namespace troupe {
namespace {

// These are the names of verl 0.10 and TRL 1.21.
constexpr auto names = std::to_array<PeerNames>({
    {"model.path", "actor_rollout_ref.model.path", "model_name_or_path"},
    {"model.revision", "", "model_revision"},
    {"model.dtype", "actor_rollout_ref.actor.fsdp_config.dtype", "bf16"},
    {"model.config_overrides", "actor_rollout_ref.model.override_config", "model_init_kwargs"},
    {"model.chat_template", "actor_rollout_ref.model.custom_chat_template", "chat_template_path"},
    {"model.template_arguments", "data.apply_chat_template_kwargs", "chat_template_kwargs"},
    {"lora.rank", "actor_rollout_ref.model.lora_rank", "lora_r"},
    {"lora.rank", "actor_rollout_ref.model.lora.rank", "use_peft"},
    {"lora.alpha", "actor_rollout_ref.model.lora_alpha", "lora_alpha"},
    {"lora.alpha", "actor_rollout_ref.model.lora.alpha", ""},
    {"lora.targets", "actor_rollout_ref.model.target_modules", "lora_target_modules"},
    {"lora.targets", "actor_rollout_ref.model.lora.target_modules", ""},
    {"data.train", "data.train_files", "dataset_name"},
    {"data.validation", "data.val_files", "dataset_test_split"},
    {"data.prompt_field", "data.prompt_key", ""},
    {"data.source_field", "data.reward_fn_key", ""},
    {"data.max_prompt_tokens", "data.max_prompt_length", "max_length"},
    {"data.max_prompt_tokens", "actor_rollout_ref.rollout.prompt_length", ""},
    {"data.shuffle", "", "shuffle_dataset"},
    {"reward.path", "reward.custom_reward_function.path", ""},
    {"reward.function", "reward.custom_reward_function.name", "reward_funcs"},
    {"reward.path", "reward.reward_model.model_path", "reward_model_name_or_path"},
    {"reward.parts", "", "reward_weights"},
    {"reward.type", "reward.reward_model.enable", ""},
    {"reward.kwargs", "reward.custom_reward_function.reward_kwargs", ""},
    {"reward.workers", "reward.num_workers", ""},
    {"tools.path", "actor_rollout_ref.rollout.multi_turn.function_tool_path", ""},
    {"tools.functions", "actor_rollout_ref.rollout.multi_turn.tool_config_path", "environment_factory"},
    {"tools.max_turns", "actor_rollout_ref.rollout.multi_turn.max_user_turns", "max_tool_calling_iterations"},
    {"tools.max_turns", "actor_rollout_ref.rollout.multi_turn.max_assistant_turns", ""},
    {"tools.format", "actor_rollout_ref.rollout.multi_turn.format", ""},
    {"tools.max_calls", "actor_rollout_ref.rollout.multi_turn.max_parallel_calls", ""},
    {"tools.max_output_bytes", "actor_rollout_ref.rollout.multi_turn.max_tool_response_length", ""},
    {"algorithm.group_size", "actor_rollout_ref.rollout.n", "num_generations"},
    {"algorithm.advantage", "algorithm.adv_estimator", "scale_rewards"},
    {"algorithm.advantage", "algorithm.norm_adv_by_std_in_grpo", ""},
    {"algorithm.lambda", "algorithm.lam", ""},
    {"algorithm.loss", "actor_rollout_ref.actor.policy_loss.loss_mode", "importance_sampling_level"},
    {"algorithm.aggregation", "actor_rollout_ref.actor.loss_agg_mode", "loss_type"},
    {"algorithm.clip_low", "actor_rollout_ref.actor.clip_ratio_low", "epsilon"},
    {"algorithm.clip_low", "actor_rollout_ref.actor.clip_ratio", ""},
    {"algorithm.clip_high", "actor_rollout_ref.actor.clip_ratio_high", "epsilon_high"},
    {"algorithm.ratio_cap", "actor_rollout_ref.actor.clip_ratio_c", "delta"},
    {"algorithm.dynamic_sampling", "algorithm.filter_groups.enable", ""},
    {"algorithm.mask_cut_off", "", "mask_truncated_completions"},
    {"algorithm.overlong_tokens", "reward.reward_kwargs.overlong_buffer_cfg.len", ""},
    {"algorithm.overlong_penalty", "reward.reward_kwargs.overlong_buffer_cfg.penalty_factor", ""},
    {"algorithm.balance_coef", "", "router_aux_loss_coef"},
    {"algorithm.routing_replay", "actor_rollout_ref.actor.router_replay.mode", ""},
    {"algorithm.kl_coef", "actor_rollout_ref.actor.kl_loss_coef", "beta"},
    {"algorithm.kl_coef", "actor_rollout_ref.actor.use_kl_loss", ""},
    {"algorithm.kl_coef", "algorithm.kl_ctrl.kl_coef", ""},
    {"algorithm.kl_estimator", "actor_rollout_ref.actor.kl_loss_type", ""},
    {"algorithm.kl_estimator", "algorithm.kl_penalty", ""},
    {"algorithm.kl_in", "algorithm.use_kl_in_reward", ""},
    {"algorithm.entropy_coef", "actor_rollout_ref.actor.entropy_coeff", "entropy_coef"},
    {"algorithm.importance_weight", "algorithm.rollout_correction.rollout_is", "vllm_importance_sampling_mode"},
    {"algorithm.importance_cap", "algorithm.rollout_correction.rollout_is_threshold",
     "vllm_importance_sampling_clip_max"},
    {"algorithm.importance_mask", "algorithm.rollout_correction.rollout_rs", ""},
    {"algorithm.mask_high", "algorithm.rollout_correction.rollout_rs_threshold", ""},
    {"algorithm.mask_low", "", "vllm_importance_sampling_clip_min"},
    {"algorithm.decoupled", "algorithm.rollout_correction.bypass_mode", ""},
    {"teacher.path", "distillation.teacher_models.teacher_model.model_path", "teacher_model_name_or_path"},
    {"teacher.revision", "", "teacher_model_revision"},
    {"teacher.weight", "distillation.distillation_loss.distillation_loss_coef", ""},
    {"critic.path", "critic.model.path", ""},
    {"critic.learning_rate", "critic.optim.lr", ""},
    {"critic.clip", "critic.cliprange_value", ""},
    {"critic.epochs", "critic.ppo_epochs", ""},
    {"critic.warmup_steps", "trainer.critic_warmup", ""},
    {"rollout.max_new_tokens", "data.max_response_length", "max_completion_length"},
    {"rollout.max_new_tokens", "actor_rollout_ref.rollout.response_length", ""},
    {"rollout.ignore_eos", "actor_rollout_ref.rollout.ignore_eos", ""},
    {"rollout.dtype", "actor_rollout_ref.rollout.dtype", ""},
    {"rollout.temperature", "actor_rollout_ref.rollout.temperature", "temperature"},
    {"rollout.top_p", "actor_rollout_ref.rollout.top_p", "top_p"},
    {"rollout.top_k", "actor_rollout_ref.rollout.top_k", "top_k"},
    {"rollout.min_p", "", "min_p"},
    {"rollout.tensor_parallel", "actor_rollout_ref.rollout.tensor_model_parallel_size", "vllm_tensor_parallel_size"},
    {"rollout.kv_cache_mib", "actor_rollout_ref.rollout.gpu_memory_utilization", "vllm_gpu_memory_utilization"},
    {"rollout.max_sequences", "actor_rollout_ref.rollout.max_num_seqs", ""},
    {"trainer.prompts_per_step", "actor_rollout_ref.actor.ppo_mini_batch_size", "gradient_accumulation_steps"},
    {"trainer.prompts_per_step", "data.train_batch_size", ""},
    {"trainer.micro_batch_tokens", "actor_rollout_ref.actor.ppo_max_token_len_per_gpu", "per_device_train_batch_size"},
    {"trainer.micro_batch_tokens", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu", ""},
    {"trainer.learning_rate", "actor_rollout_ref.actor.optim.lr", "learning_rate"},
    {"trainer.warmup_steps", "actor_rollout_ref.actor.optim.lr_warmup_steps", "warmup_steps"},
    {"trainer.warmup_ratio", "actor_rollout_ref.actor.optim.lr_warmup_steps_ratio", "warmup_ratio"},
    {"trainer.schedule", "actor_rollout_ref.actor.optim.lr_scheduler_type", "lr_scheduler_type"},
    {"trainer.schedule", "actor_rollout_ref.actor.optim.warmup_style", ""},
    {"trainer.schedule", "actor_rollout_ref.actor.optim.lr_decay_style", ""},
    {"trainer.weight_decay", "actor_rollout_ref.actor.optim.weight_decay", "weight_decay"},
    {"trainer.max_grad_norm", "actor_rollout_ref.actor.grad_clip", "max_grad_norm"},
    {"trainer.max_grad_norm", "actor_rollout_ref.actor.optim.clip_grad", ""},
    {"trainer.optimizer", "actor_rollout_ref.actor.optim.optimizer", "optim"},
    {"trainer.adam_beta1", "actor_rollout_ref.actor.optim.betas", "adam_beta1"},
    {"trainer.adam_beta2", "", "adam_beta2"},
    {"trainer.adam_epsilon", "", "adam_epsilon"},
    {"trainer.epochs", "trainer.total_epochs", "num_train_epochs"},
    {"trainer.steps", "trainer.total_training_steps", "max_steps"},
    {"trainer.ranks", "trainer.n_gpus_per_node", "num_processes"},
    {"trainer.shard", "", "deepspeed"},
    {"trainer.shard", "", "fsdp"},
    {"trainer.tensor_parallel", "actor_rollout_ref.actor.megatron.tensor_model_parallel_size", ""},
    {"trainer.expert_parallel", "actor_rollout_ref.actor.megatron.expert_model_parallel_size", ""},
    {"trainer.context_parallel", "actor_rollout_ref.actor.megatron.context_parallel_size", ""},
    {"trainer.context_parallel", "actor_rollout_ref.actor.ulysses_sequence_parallel_size", ""},
    {"trainer.offload", "actor_rollout_ref.actor.fsdp_config.param_offload", ""},
    {"trainer.offload", "actor_rollout_ref.actor.fsdp_config.optimizer_offload", ""},
    {"trainer.activation_checkpointing", "actor_rollout_ref.model.enable_gradient_checkpointing",
     "gradient_checkpointing"},
    {"sync.every_steps", "", "steps_per_generation"},
    {"sync.every_steps", "", "generation_batch_size"},
    {"validation.max_prompts", "data.val_max_samples", ""},
    {"validation.every_steps", "trainer.test_freq", "eval_steps"},
    {"validation.at_start", "trainer.val_before_train", "eval_on_start"},
    {"validation.samples", "actor_rollout_ref.rollout.val_kwargs.n", "num_generations_eval"},
    {"validation.temperature", "actor_rollout_ref.rollout.val_kwargs.temperature", ""},
    {"validation.top_k", "actor_rollout_ref.rollout.val_kwargs.top_k", ""},
    {"validation.top_p", "actor_rollout_ref.rollout.val_kwargs.top_p", ""},
    {"checkpoint.every_steps", "trainer.save_freq", "save_steps"},
    {"checkpoint.keep", "trainer.max_actor_ckpt_to_keep", "save_total_limit"},
    {"cluster.hosts", "trainer.nnodes", ""},
    {"cluster.colocate", "actor_rollout_ref.hybrid_engine", "vllm_mode"},
    {"run.dir", "trainer.default_local_dir", "output_dir"},
    {"run.seed", "data.seed", "seed"},
});

// These are common settings that have no key here. Each row has the endings of their names, and what a user should
// know.
constexpr auto without_key = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"ppo_epochs num_iterations", "Troupe trains on each sample once"},
    {"trainer.logger trainer.project_name trainer.experiment_name report_to run_name logging_steps",
     "Troupe logs each step to run.dir, from where docs/watching.md leads to TensorBoard and Weights & Biases"},
    {"rollout.name rollout.mode actor.strategy model.use_remove_padding actor.use_dynamic_bsz use_vllm",
     "Troupe has its own sampler and trainer, which pack tokens without padding"},
});

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

/// Returns the key of the rows that match, unless they have several.
std::string_view only_key(const auto& matches) {
  std::string_view key;
  for (const PeerNames& row : names) {
    if (!matches(row)) continue;
    if (!key.empty() && key != row.key) return {};
    key = row.key;
  }
  return key;
}

}  // namespace

std::span<const PeerNames> peer_names() { return names; }

std::string_view counterpart_of(std::string_view name) {
  const std::string ending = '.' + std::string(name);
  const std::string_view leaf = leaf_of(name);
  if (leaf.empty()) return {};
  std::string_view key = only_key([&](const PeerNames& row) { return row.verl == name || row.trl == name; });
  if (key.empty()) key = only_key([&](const PeerNames& row) { return row.verl.ends_with(ending); });
  // A longer name is one of verl's own, where the same last part means other things in other places.
  if (!key.empty() || std::ranges::count(name, '.') > 1) return key;
  const std::string_view section = name.substr(0, name.size() - leaf.size());
  const auto has_leaf = [&](const PeerNames& row) { return row.trl == leaf || leaf_of(row.verl) == leaf; };
  if (!section.empty())
    key = only_key([&](const PeerNames& row) { return row.key.starts_with(section) && has_leaf(row); });
  // A last part of one word, such as `path` or `epsilon`, says too little outside its section.
  if (!key.empty() || leaf.find('_') == std::string_view::npos) return key;
  return only_key(has_leaf);
}

std::string_view why_no_counterpart(std::string_view name) {
  if (std::ranges::count(names, name, &PeerNames::verl) > 0) return {};
  const std::string whole = '.' + std::string(name);
  for (const auto& [endings, reason] : without_key) {
    for (const auto ending : std::views::split(endings, ' ')) {
      if (whole.ends_with('.' + std::string(ending.begin(), ending.end()))) return reason;
    }
  }
  return {};
}

std::string_view hint_for_peer_value(std::string_view key) {
  if (key.ends_with(".top_k")) return "0 keeps all tokens";
  if (key == "lora.targets") return "[] stands for all-linear";
  if (key == "trainer.warmup_steps") return "trainer.warmup_ratio takes a share of the steps";
  return {};
}

bool is_verl_section(std::string_view name) {
  const std::string start = std::string(name) + '.';
  return std::ranges::any_of(names, [&](const PeerNames& row) { return row.verl.starts_with(start); });
}

}  // namespace troupe
