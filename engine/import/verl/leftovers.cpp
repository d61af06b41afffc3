#include <troupe/engine/import/verl/sections.hpp>

namespace troupe::verl {
namespace {

/// These would change what is learned. Each has a value at which it does nothing.
void list_missing(Translation& t) {
  t.miss_unless("*actor.ppo_epochs", 1, "Troupe trains on each sample once.");
  t.miss_unless("data.train_max_samples", -1, "Troupe reads all rows. Cut the file.");
  t.miss_unless(
      "data.custom_cls.path data.custom_cls.name data.tokenizer *.model.tokenizer_path *.model.hf_config_path "
      "*.model.external_lib *.ref.model.path",
      {}, "Troupe reads the rows, and the files in the model's folder, by itself.");
  t.miss_unless("*.rollout.do_sample", true, "Training needs samples.");
  t.miss_unless("*.lora_adapter_path *.lora.adapter_path", {}, "Give the adapter's folder as model.path.");
  t.miss_unless("*.exclude_modules", {}, "Name the modules that get adapters in lora.targets.");
  t.miss_unless("*.lora.dropout", 0, "Troupe has no dropout.");
  t.miss_unless("critic.model.lora_rank critic.model.lora.rank", 0, "All of the critic is trained.");
  const std::string constant = "The critic's rate is constant.";
  t.miss_unless("critic.optim.lr_warmup_steps_ratio", 0, constant);
  t.miss_unless("critic.optim.lr_warmup_steps", -1, constant);
  t.miss_unless("critic.optim.lr_scheduler_type critic.optim.lr_decay_style", "constant", constant);
  t.miss_unless(
      "*.engine_kwargs.*overrid* *.engine_kwargs.*rope_* *.engine_kwargs.*quantization* *.engine_kwargs.*.dtype "
      "*.engine_kwargs.*logits_processor* *.engine_kwargs.*sampling_params* *.engine_kwargs.*generation_config*",
      {}, "The sampler has the trainer's model, and samples by the keys of rollout. See model.config_overrides.");
  t.miss_unless("*.optim.num_cycles", 0.5, "The rate falls once.");
  t.miss_unless("*.optim.total_training_steps", -1, "See trainer.decay_steps.");
  t.miss_unless("*.full_determinism", false, "See run.deterministic.");
  t.miss_unless("*.lora.type", "lora", "Troupe has plain LoRA.");
  t.miss_unless("algorithm.rollout_correction.loss_type", "ppo_clip", "Troupe does not have it.");
  t.miss_unless("reward.reward_manager.source", "register",
                "Troupe has no reward managers. Do its work in the reward function.");
  t.miss_unless("algorithm.kl_ctrl.type", "fixed", "The weight of the KL term is fixed.");
  t.miss_unless(
      "algorithm.use_pf_ppo *.rollout_is_batch_normalize *.mtp.enable* *.qat.enable *.moe_router_enable_expert_bias "
      "skip.*.enable *.freeze_moe_router",
      false, "Troupe does not have it.");
  t.miss_unless("*.moe_z_loss_coeff *.moe_router_bias_update_rate *.dsa_indexer_loss_coeff *.rollout.over_sample_rate",
                0, "Troupe does not have it.");
  t.miss_unless("*.actor.*.moe_aux_loss_coeff", 0, "See algorithm.balance_coef, whose loss is a mean over the layers.");
  t.miss_unless("*.moe_router_load_balancing_type", "none", "See algorithm.balance_coef.");
  t.miss_unless("*.distillation_loss.loss_max_clamp *.distillation_loss.log_prob_min_clamp", {},
                "The teacher's term has no bound.");
  t.miss_unless("distillation.teacher_key", "data_source", "Teachers are chosen by data.source_field.");
  t.miss_unless("*.loss_scale_factor", {}, "The aggregation `constant` divides by rollout.max_new_tokens.");
  t.miss_unless("*.rollout.quantization *.kv_cache_dtype *.actor.*.fp8 *.actor.*.fp8_recipe", {},
                "On a GPU, Troupe computes in bfloat16 or float32.");
  t.miss_unless("*.multi_turn.interaction_config_path", {},
                "Write the interaction as a method, and name it in tools.user_method.");
  t.miss_unless("*.agent_loop_config_path *.custom_async_server.*", {},
                "Write the loop as an agent: see docs/agents.md.");
  t.miss_unless("*sandbox_fusion.url", {}, "Call the sandbox from a reward of your own.");
  const PeerSetting bases = t.take({"defaults"});
  t.drop(bases, "They belong to verl's own machinery.");
  for (const Json& base : bases.value) {
    if (base != "ppo_trainer" && base != "ppo_megatron_trainer" && base != "_self_")
      t.miss(bases, "Other configs are not read. Import the config that verl prints with --cfg job.");
  }
  t.miss_unless("trainer.val_only", false, "Run troupe eval.");
  t.miss_unless("trainer.v1.trainer_mode", "sync",
                "The run file is synchronous. Set cluster.colocate to false, and raise sync.max_staleness.");
  if (const PeerSetting resumes = t.take({"trainer.resume_mode"}); resumes.text() == "resume_path")
    t.miss(
        resumes,
        "Troupe cannot resume verl's checkpoints. Merge one into a Hugging Face folder, and give that as model.path.");
  if (const PeerSetting loop = t.take({rollout("agent.default_agent_loop")}, "single_turn_agent");
      loop.text() != "single_turn_agent" && loop.text() != "tool_agent")
    t.miss(loop, "Write the loop as an agent: see docs/agents.md.");
  t.take({"trainer.resume_from_path", "algorithm.kl_ctrl.*", "algorithm.pf_ppo.*", "algorithm.filter_groups.*",
          "*.mtp.*", "*.qat.*", "*sandbox_fusion.*", "skip.*", "trainer.v1.*", actor("policy_loss.*"), actor("tau_*"),
          "critic.enable", "*.model.lora*", "critic.model.target_modules", "*.optim.muon_*", "critic.optim.min_lr*",
          "reward.reward_manager.module.*"});
}

void list_unneeded(Translation& t) {
  t.drop_all("data.image_* data.video_* data.audio_* data.*multi_modal* data.mm_* *.freeze_vi* *.freeze_audio*",
             "Troupe trains on text, and refuses a row with an image.");
  t.drop_all(
      "trainer.logger trainer.project_name trainer.experiment_name trainer.log_val_generations trainer.*_data_dir "
      "*.trace.* *.prometheus.* *profiler* *.disable_log_stats *.calculate_entropy *.calculate_sum_pi_squared "
      "*_metrics_interval",
      "The run folder gets the logs, and docs/watching.md says how to follow them.");
  t.drop_all("*.seed *.data_loader_seed *actor.shuffle critic.shuffle",
             "run.seed decides the order of the data and all samples.");
  t.drop_all("actor_rollout_ref.ref.* *.rollout.log_prob_* *.calculate_log_probs",
             "The trainer computes the reference's log-probs, and the sampler always records its own.");
  t.drop_all(
      "critic.fsdp.* critic.megatron.* critic.veomni.* critic.strategy critic.*_size* critic.*_per_gpu "
      "critic.use_dynamic_bsz critic.rollout_n critic.model.*checkpointing",
      "The critic has the layout and the batches of the trainer.");
  t.drop_all("*offload* *.free_cache_engine *.multi_stage_wake_up *.overlap_cpu_optimizer*",
             "With cluster.colocate, a role offloads everything while it waits.");
  t.drop_all(
      "*pipeline* *.engine.pp *.engine.vpp *.engine.etp *.expert_tensor_parallel_size *.fsdp_size *fully_shard* "
      "*.enable_full_shard *.reshard_after_forward *_prefetch *.use_orig_params *.wrap_policy.* *.use_megatron_fsdp",
      "trainer.shard divides the weights among all trainers, and there are no pipeline stages.");
  t.drop_all(
      "*.gpu_memory_utilization *.max_model_len *.max_num_batched_tokens *.rollout.*_parallel_size "
      "*.rollout.n_gpus_per_node *.rollout.nnodes *.inference.* reward.reward_model.* reward_model.rollout.*",
      "Troupe sizes its samplers, teachers and reward models from the model and the memory.");
  t.drop_all("*.model_dtype *.mixed_precision.* *_dtype *.use_precision_aware_optimizer",
             "Weights, gradient sums, routers and optimizer state are always float32.");
  t.drop_all("*checkpoint.* *dist_checkpointing* trainer.*ckpt* trainer.default_hdfs_dir trainer.esi_redundant_time",
             "A checkpoint has everything, and resumes in any layout.");
  const std::string own_engines = "Troupe has its own kernels, sampler and weight transfer.";
  t.drop(t.take({"model_engine"}), own_engines);
  t.drop_all(
      "*.use_remove_padding *.use_fused_kernels *.fused_kernel_options.* *.use_liger *.use_torch_compile *.tiled_mlp.* "
      "*.entropy_checkpointing *.entropy_from_logits* *.pad_to_length* *.use_prefix_grouper *_implementation *_impl "
      "*attention_backend* *_fusion *.impl_cfg.* *.turbo_config.* *mbridge "
      "*.recompute_* *.moe_enable_deepep *.moe_grouped_gemm *.moe_shared_expert_overlap *.moe_token_dispatcher_type "
      "*.persist_layer_norm *_transformer_config.use_* *.context_parallel_algo *.cp_partition_mode "
      "*.max_seqlen_per_dp_cp_rank *.sequence_packing_scheduler *.sequence_parallel "
      "*.rollout.name *.rollout.mode *.enforce_eager *.cudagraph_* *.enable_chunked_prefill *.enable_prefix_caching "
      "*.engine_kwargs.* *.load_format *.layered_summon *.checkpoint_engine.* *.scheduling_policy "
      "*.skip_tokenizer_init *.disaggregation.* *.logprobs_mode *.forward_only *.use_distributed_optimizer "
      "*.agent.num_workers trainer.balance_batch trainer.device actor@* *.strategy",
      own_engines);
  t.drop_all(
      "ray_kwargs.* hydra.* transfer_queue.* *.nccl_timeout trainer.ray_* "
      "trainer.use_legacy_worker_impl trainer.use_v1 *.trust_remote_code *.use_shm data.dataloader_num_workers "
      "data.filter_overlong_prompts_workers data.return_* data.val_batch_size data.validation_shuffle "
      "*.tokenization_sanity_check_mode *.use_inference_chat_template *.zero_indexed_step",
      "They belong to verl's own machinery.");
}

}  // namespace

void judge_the_rest(Translation& t) {
  list_missing(t);
  list_unneeded(t);
}

}  // namespace troupe::verl
