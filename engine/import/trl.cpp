// The names and the defaults are those of TRL 1.21.

#include <algorithm>
#include <cmath>

#include <fmt/format.h>

#include <troupe/engine/import/translation.hpp>
#include <troupe/io/arithmetic.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/glob.hpp>

namespace troupe {
namespace {

bool is(const Translation& t, std::string_view trainer) { return t.job().trainer == trainer; }

std::int64_t default_group_size(const Translation& t) { return is(t, "grpo") ? 8 : is(t, "rloo") ? 2 : 1; }

void translate_model(Translation& t) {
  const PeerSetting path = t.take({"model_name_or_path"});
  path.is_set() ? t.carry("model.path", t.model_of(path.text()), {path})
                : t.miss(path, "The job names no model. Set model.path.");
  t.carry("model.revision", t.take({"model_revision", "model_init_kwargs.revision"}));
  if (const PeerSetting file = t.take({"chat_template_path"}); file.is_set())
    t.carry("model.chat_template", t.path_of(file.text()), {file});
  t.carry("model.template_arguments", t.take_object("chat_template_kwargs"));
  const PeerSetting bf16 = t.take({"bf16"}, true), fp16 = t.take({"fp16"});
  t.carry("model.dtype", bf16.flag() || fp16.flag() ? "auto" : "float32", {bf16});
  if (fp16.flag()) t.miss(fp16, "The trainer computes in bfloat16 or float32.");

  const PeerSetting enabled = t.take({"use_peft"}), rank = t.take({"lora_r"}, 16), alpha = t.take({"lora_alpha"}, 32),
                    dropout = t.take({"lora_dropout"}, 0.05),
                    targets = t.take({"lora_target_modules"}, Json::array({"q_proj", "v_proj"}));
  if (!enabled.flag()) return;
  t.carry("lora.rank", rank.value, {rank, enabled});
  t.carry("lora.alpha", alpha);
  t.carry_targets(targets);
  if (dropout.number() > 0) t.miss(dropout, "Troupe has no dropout.");
}

/// Returns the entry of `data.train` for what load_dataset() would read.
std::string data_entry(const Translation& t, const std::string& path, const std::string& subset,
                       const std::string& split) {
  std::error_code absent;
  if (!fs::is_directory(t.locate(path), absent))
    return fmt::format("hub:{}{}{}:{}", path, subset.empty() ? "" : "/", subset, split);
  const fs::path folder = fs::path(path) / (subset == "default" ? "" : subset);
  // If no file is named after a split, all of them are the split `train`.
  for (const std::string& name :
       {split + '*', std::string("*.parquet"), std::string("*.json*"), std::string("*.csv")}) {
    if (!glob(t.locate(folder / "**" / name)).empty()) return t.path_of(folder / "**" / name);
    if (split != "train") break;
  }
  return t.path_of(folder / "**" / (split + '*'));
}

void translate_mixture(Translation& t, const PeerSetting& mixture) {
  std::vector<std::string> entries;
  for (const Json& one : mixture.value) {
    const auto member = [&](const char* key, const Json& fallback = nullptr) {
      return PeerSetting{fmt::format("datasets.{}", key), one.contains(key) ? one[key] : fallback};
    };
    const std::string path = member("path").text(), split = member("split", "train").text();
    PeerSetting files = member("data_files");
    if (files.value.is_object()) files.value = files.value.value(split, Json::array());
    const bool has_own_files =
        files.is_set() && (path == "json" || path == "parquet" || path == "csv" || path == "arrow");
    if (has_own_files) {
      for (const std::string& file : files.texts()) entries.push_back(t.path_of(file));
    } else {
      entries.push_back(data_entry(t, path, member("name").text(), split));
    }
    if (member("fraction").is_set() || member("data_dir").is_set() || member("columns").is_set() ||
        files.is_set() != has_own_files)
      t.miss(mixture, "Troupe reads all files, rows and columns of a split.");
  }
  t.carry("data.train", entries, {mixture});
}

void translate_data(Translation& t, bool validates) {
  const PeerSetting name = t.take({"dataset_name"}), subset = t.take({"dataset_config"}),
                    mixture = t.take({"datasets"}), train = t.take({"dataset_train_split"}, "train"),
                    test = t.take({"dataset_test_split"}, "test");
  if (mixture.value.is_array() && !mixture.value.empty()) {
    translate_mixture(t, mixture);
  } else if (name.is_set()) {
    t.carry("data.train", data_entry(t, name.text(), subset.text(), train.text()), {name, subset, train});
    if (validates)
      t.carry("data.validation", data_entry(t, name.text(), subset.text(), test.text()), {name, subset, test});
  } else {
    t.miss(name, "The job names no data. Set data.train.");
  }
  // The trainer's sampler shuffles the rows of sft in any case.
  const PeerSetting shuffles = t.take({"shuffle_dataset"});
  if (!is(t, "sft")) t.carry("data.shuffle", shuffles);
  t.carry("run.seed", t.take({"seed"}, 42));
  const PeerSetting longest = is(t, "sft") ? t.take_or_null("max_length", 1024) : t.take({"max_prompt_length"});
  t.carry("data.max_prompt_tokens", longest.is_set() ? longest.value : Json(1'000'000'000), {longest});
  if (longest.is_set()) t.assume("A row that is too long is skipped, where TRL would cut it.");
}

void translate_rewards(Translation& t) {
  const PeerSetting model = t.take({"reward_model_name_or_path"}), functions = t.take({"reward_funcs"}),
                    weights = t.take({"reward_weights"});
  Json parts = Json::array();
  if (model.is_set()) parts.push_back({{"type", "model"}, {"path", t.model_of(model.text())}});
  for (const std::string& name : functions.texts()) {
    const std::size_t dot = name.rfind('.');
    Json& part = parts.emplace_back(Json{{"type", "python"},
                                         {"module", dot == std::string::npos ? "trl.rewards" : name.substr(0, dot)},
                                         {"function", name.substr(dot + 1)}});
    if (name == "get_soft_overlong_punishment")
      part["kwargs"] = {{"max_completion_len", 1280}, {"soft_punish_cache", 256}};
  }
  if (parts.empty()) return t.miss(functions, "The job names no reward. Set reward.type.");
  if (weights.is_set() && weights.value.size() != parts.size())
    throw InputError("reward_weights must have a number for each reward");
  auto part = parts.begin();
  for (const Json& weight : weights.value) (*part++)["weight"] = weight;
  t.carry("reward.parts", parts, {functions, model, weights});
}

/// Returns how many processes train, which is the launcher's setting and not TRL's.
PeerSetting take_processes(Translation& t) {
  PeerSetting all = t.take({"num_processes"});
  const PeerSetting each = t.take({"nproc_per_node"}), nodes = t.take({"nnodes"}, 1),
                    file = t.take({"config_file", "accelerate_config"});
  std::error_code absent;
  if (!all.is_set() && each.value.is_number()) {
    all = {each.name, each.count() * nodes.count(), each.given};
    std::ranges::copy(nodes.given, std::back_inserter(all.given));
  } else if (!all.is_set() && file.is_set() && fs::is_regular_file(t.locate(file.text()), absent)) {
    const Json config = read_job_config(t.locate(file.text()));
    if (config.contains("num_processes")) all = {file.name, config["num_processes"], file.given};
  }
  if (all.is_set()) return all;
  t.assume("The job has one process. If it has more, add num_processes=N, since TRL's batch grows with them.");
  return {all.name, 1};
}

/// Returns the updates that TRL makes of each generation.
std::int64_t translate_batches(Translation& t) {
  const PeerSetting processes = take_processes(t), each = t.take({"per_device_train_batch_size"}, 8),
                    passes = t.take({"gradient_accumulation_steps"}, 1);

  t.carry("trainer.ranks", processes);
  const PeerSetting sharded = t.take({"deepspeed", "fsdp", "config_file", "accelerate_config"}, false);
  t.carry("trainer.shard", sharded.value != false && !sharded.value.empty() && processes.count() > 1 ? "full" : "none",
          {sharded});
  const PeerSetting recomputes = t.take({"activation_checkpointing", "gradient_checkpointing"}, true);
  t.carry("trainer.activation_checkpointing", recomputes.flag() ? Json::array({"layer"}) : Json::array(), {recomputes});

  const PeerSetting samples = t.take({"num_generations"}, default_group_size(t));
  const std::int64_t rows = PeerSetting{"the batch", each.count() * processes.count()}.count() * passes.count();
  t.carry("trainer.prompts_per_step", divide_up(rows, samples.count()), {each, passes, processes, samples});
  if (rows % samples.count() != 0) t.miss(each, "A step has whole groups, so the batch was rounded up.");
  if (is(t, "sft")) return 1;

  t.carry("algorithm.group_size", samples);
  const PeerSetting steps = t.take({"steps_per_generation"}, passes.count()),
                    generated = t.take({"generation_batch_size"});
  const std::int64_t updates =
      std::max<std::int64_t>(1, generated.is_set() ? generated.count() / rows : steps.count() / passes.count());
  t.carry("sync.every_steps", updates, {steps, generated});
  t.carry("sync.max_staleness", updates - 1, {steps, generated});
  const PeerSetting split = t.take({"vllm_tensor_parallel_size"}, 1), mode = t.take({"vllm_mode"}, "colocate");
  t.carry("rollout.tensor_parallel", split);
  if (mode.text() == "colocate" && processes.count() > 1) {
    t.carry("cluster.colocate", true, {mode});
    t.carry("rollout.workers", processes.count() / split.count(), {processes});
  }
  return updates;
}

/// transformers reads a count below 1 as a share of the run.
void carry_interval(Translation& t, const char* key, const PeerSetting& strategy, const PeerSetting& steps,
                    const PeerSetting& total) {
  if (strategy.value == false || strategy.text() == "no") return t.carry(key, 0, {strategy});
  if (strategy.text() != "steps") return t.miss(strategy, fmt::format("Troupe counts in steps. Set {}.", key));
  if (steps.number() >= 1) return t.carry(key, steps.whole(), {steps, strategy});
  if (total.whole() <= 0 || steps.number() < 0)
    return t.miss(steps, fmt::format("Troupe counts in steps. Set {}.", key));
  t.carry(key, static_cast<std::int64_t>(std::ceil(steps.number() * total.number())), {steps, strategy});
}

/// Returns whether the job validates.
bool translate_course(Translation& t) {
  const PeerSetting steps = t.take({"max_steps"}, -1), epochs = t.take({"num_train_epochs"}, 3);
  if (steps.whole() > 0) {
    t.carry("trainer.steps", steps);
  } else if (epochs.number() != std::floor(epochs.number())) {
    t.miss(epochs, "Epochs are whole. Set trainer.steps.");
  } else {
    t.carry("trainer.epochs", epochs.count(), {epochs});
  }
  carry_interval(t, "checkpoint.every_steps", t.take({"save_strategy"}, "steps"), t.take({"save_steps"}, 500), steps);
  const PeerSetting keep = t.take({"save_total_limit"});
  t.carry("checkpoint.keep", keep.is_set() ? keep.value : Json(1'000'000), {keep});
  t.drop_all("output_dir", "Troupe cannot resume TRL's checkpoints, so the run gets a folder of its own.");
  const PeerSetting strategy = t.take({"eval_strategy"}, "no"),
                    interval = t.take({"eval_steps"}, t.take({"logging_steps"}, 10).value),
                    at_start = t.take({"eval_on_start"}, false);
  if (strategy.value == false || strategy.text() == "no") return false;
  carry_interval(t, "validation.every_steps", strategy, interval, steps);
  t.carry("validation.at_start", at_start);
  return true;
}

void translate_optimizer(Translation& t) {
  t.carry_choice("trainer.optimizer", t.take({"optim"}, "adamw_torch"),
                 {{"adamw_torch", "adamw"}, {"adamw_torch_fused", "adamw"}, {"sgd", "sgd"}});
  t.carry("trainer.learning_rate", t.take({"learning_rate"}, is(t, "sft") ? 2e-5 : 1e-6));
  for (const std::string name : {"weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon"})
    t.carry("trainer." + name, t.take({name}));
  const PeerSetting schedule = t.take({"lr_scheduler_type"}, "linear"),
                    warmup = t.take({"warmup_steps", "warmup_ratio"}, 0);
  t.carry_choice(
      "trainer.schedule", schedule,
      {{"linear", "linear"}, {"cosine", "cosine"}, {"constant", "constant"}, {"constant_with_warmup", "constant"}});
  if (schedule.text() == "constant") return;
  warmup.number() < 1 || warmup.name == "warmup_ratio" ? t.carry("trainer.warmup_ratio", warmup)
                                                       : t.carry("trainer.warmup_steps", warmup.whole(), {warmup});
}

void translate_sampling(Translation& t, bool validates) {
  const PeerSetting temperature = t.take({"temperature"}, 1), top_k = t.take({"top_k"}, 0),
                    samples =
                        t.take({"num_generations_eval"}, t.take({"num_generations"}, default_group_size(t)).value);
  const PeerSetting longest = t.take_or_null("max_completion_length", 512);
  longest.is_set() ? t.carry("rollout.max_new_tokens", longest)
                   : t.miss(longest, "A completion needs a limit. Set rollout.max_new_tokens.");
  t.carry("rollout.temperature", temperature);
  t.carry("rollout.top_k", std::max<std::int64_t>(0, top_k.whole()), {top_k});
  t.carry("rollout.top_p", t.take({"top_p"}));
  t.carry("rollout.min_p", t.take({"min_p"}));
  t.carry("algorithm.mask_cut_off", t.take({"mask_truncated_completions"}));
  t.carry("tools.max_turns", t.take({"max_tool_calling_iterations"}));
  if (!validates) return;
  t.carry("validation.temperature", temperature);
  t.carry("validation.samples", samples);
}

/// Returns whether the job weighs samples by the gap between vLLM and the trainer.
bool translate_correction(Translation& t) {
  const PeerSetting has_vllm = t.take({"use_vllm"}), corrects = t.take({"vllm_importance_sampling_correction"}, true),
                    mode = t.take({"vllm_importance_sampling_mode"}, "sequence_mask"),
                    low = t.take({"vllm_importance_sampling_clip_min"}, 0),
                    cap = t.take({"vllm_importance_sampling_cap"}),
                    high = cap.is_set() ? cap : t.take_or_null("vllm_importance_sampling_clip_max", 3);
  if (!is(t, "grpo") || !has_vllm.flag() || !corrects.flag()) return false;
  for (const auto& [name, idle] : {std::pair("top_p", 1), {"top_k", 0}, {"min_p", 0}}) {
    if (const PeerSetting filter = t.take({name}, idle); filter.number() > 0 && filter.number() != idle)
      t.miss(filter,
             "It filters the samples, but log-probs are over the whole vocabulary, where TRL's are over the rest.");
  }
  const std::string kind = mode.text(), level = kind.substr(0, kind.find('_'));
  t.carry("algorithm.importance_weight", level, {mode, has_vllm, corrects});
  t.carry("algorithm.importance_cap", kind.ends_with("_mask") || !high.is_set() ? Json(0) : high.value,
          {kind.ends_with("_mask") ? mode : high});
  if (kind.ends_with("_mask")) {
    t.carry("algorithm.importance_mask", level, {mode});
    t.carry("algorithm.mask_low", low);
    t.carry("algorithm.mask_high", high.is_set() ? high.value : Json(1e9), {high});
  } else if (low.number() > 0) {
    t.miss(low, "The weight is truncated only from above.");
  }
  return true;
}

void translate_clip(Translation& t, std::int64_t updates, bool is_cispo) {
  const PeerSetting low = t.take({"epsilon"}, 0.2), high = t.take({"epsilon_high"}, low.value),
                    cap = t.take({"delta"}, 0), steps = t.take({"steps_per_generation", "generation_batch_size"});
  const bool has_weight = translate_correction(t);
  t.carry("algorithm.decoupled", has_weight || updates == 1, {steps});
  if (updates == 1) {
    if (!has_weight) t.carry("algorithm.importance_weight", "none", {steps});
    for (const PeerSetting& setting : {low, high, cap})
      t.drop(setting, "With one update for each generation, the ratio is 1.");
  } else if (has_weight) {
    for (const PeerSetting& setting : {low, high, cap}) {
      if (setting.number() > 0)
        t.miss(setting, "A run has an importance weight or a clip, and this one keeps the weight.");
    }
    t.miss(t.take({"vllm_importance_sampling_mode"}, "sequence_mask"),
           "TRL weighs and masks by the sampler's error alone, and this run also by the generation's earlier updates.");
  } else {
    if (is(t, "rloo")) t.miss(low, "The run clips each token's ratio, where TRL clips their product.");
    t.carry("algorithm.clip_low", is_cispo ? Json(1) : low.value, {low});
    t.carry("algorithm.clip_high", high.number() - (is_cispo ? 1 : 0), {high});
    t.carry("algorithm.ratio_cap", cap);
  }
}

void translate_grpo(Translation& t, std::int64_t updates) {
  const PeerSetting loss = t.take({"loss_type"}, "dapo"), level = t.take({"importance_sampling_level"}, "token"),
                    beta = t.take({"beta"}, 0), is_unbiased = t.take({"use_bias_correction_kl"}, true);
  const PeerSetting scale = t.take({"scale_rewards"}, "group");
  if (scale.text() == "batch")
    t.miss(scale,
           "The run normalizes the advantages over the step's tokens, where TRL divides by the spread of the rewards.");
  t.carry_choice("algorithm.advantage", scale,
                 {{"group", "group_std"},
                  {"true", "group_std"},
                  {"none", "group_mean"},
                  {"false", "group_mean"},
                  {"batch", "group_mean_batch_std"}});
  t.carry_choice("algorithm.aggregation", loss,
                 {{"dapo", "token_mean"},
                  {"bnpo", "token_mean"},
                  {"cispo", "token_mean"},
                  {"grpo", "sequence_mean"},
                  {"dr_grpo", "constant"}});
  if (loss.text() == "cispo") {
    t.carry("algorithm.loss", "cispo", {loss});
  } else if (level.text() == "sequence") {
    t.carry("algorithm.loss", "gspo", {level});
  }
  translate_clip(t, updates, loss.text() == "cispo");
  t.carry("algorithm.kl_coef", beta);
  // Times the ratio, k3 has the gradient of k2.
  if (beta.number() > 0) t.carry("algorithm.kl_estimator", is_unbiased.flag() ? "k2" : "k3", {is_unbiased});
  t.carry("algorithm.entropy_coef", t.take({"entropy_coef"}));
}

void translate_algorithm(Translation& t, std::int64_t updates) {
  const PeerSetting trainer{"trainer", t.job().trainer};
  t.carry_choice("algorithm.name", trainer,
                 {{"grpo", "grpo"}, {"rloo", "rloo"}, {"sft", "sft"}, {"distillation", "distill"}});
  const PeerSetting balance = t.take({"router_aux_loss_coef"});
  t.carry("algorithm.balance_coef", balance);
  if (!balance.is_set() && !is(t, "distillation")) {
    t.assume(
        "The model has no experts. If it has, TRL takes router_aux_loss_coef from its config.json, so set "
        "algorithm.balance_coef to that.");
  }
  if (is(t, "sft")) {
    if (const PeerSetting own = t.take({"assistant_only_loss"}, false); !own.flag())
      t.assume(
          "In a row of messages only the assistant's turns are trained, where TRL would train on all. A row of plain "
          "text is refused.");
    return;
  }
  // TRL's trainer routes each token anew.
  t.carry("algorithm.routing_replay", false, {trainer});
  if (is(t, "distillation")) {
    const PeerSetting teacher = t.take({"teacher_model_name_or_path"});
    teacher.is_set() ? t.carry("teacher.path", t.model_of(teacher.text()), {teacher})
                     : t.miss(teacher, "The job names no teacher. Set teacher.path.");
    t.carry("teacher.revision", t.take({"teacher_model_revision"}));
    return t.miss(t.take({"beta"}, 1),
                  "Troupe estimates the reverse KL from the sampled tokens, where TRL compares the whole vocabulary.");
  }
  translate_rewards(t);
  if (is(t, "grpo")) return translate_grpo(t, updates);
  t.carry("algorithm.kl_coef", t.take({"beta"}, 0.05));
  translate_clip(t, updates, false);
}

void judge_the_rest(Translation& t) {
  const std::string lacks = "Troupe does not have it.";
  t.miss_unless("num_iterations", 1, "Troupe trains on each sample once.");
  t.miss_unless("repetition_penalty top_entropy_quantile", 1, lacks);
  t.miss_unless("label_smoothing_factor", 0, lacks);
  t.miss_unless(
      "sync_ref_model use_adaptive_entropy normalize_advantages use_rslora use_dora load_in_?bit "
      "load_best_model_at_end",
      false, lacks);
  t.miss_unless("multi_objective_aggregation", "sum_then_normalize", lacks);
  t.miss_unless("loss_type", "nll", lacks);
  t.miss_unless("completion_only_loss", true, "Only the completion is trained.");
  t.miss_unless("packing", false,
                "Rows are always packed, but a step counts rows where TRL counts packed sequences. Raise "
                "trainer.prompts_per_step.");
  t.miss_unless("push_to_hub", false, "Upload the folder final/ yourself.");
  t.miss_unless("resume_from_checkpoint", false, "Troupe cannot resume TRL's checkpoints. Give one as model.path.");
  t.miss_unless("eos_token", "<EOS_TOKEN>", "The end token is the one in the model's folder.");
  t.miss_unless("test_split_size", {}, "Give held-out rows as data.validation.");
  t.miss_unless("dataset_text_field", "text", "sft needs messages, or a prompt and a completion.");
  t.miss_unless(
      "generation_kwargs.* vllm_structured_outputs_regex off_policy_mask_threshold reward_clip_range "
      "lr_scheduler_kwargs* optim_args neftune_noise_alpha lora_modules_to_save lora_target_parameters",
      {}, lacks);
  t.take({"sapo_*", "vespo_*", "ref_model_*", "entropy_coef_*", "entropy_target", "bnb_*", "use_bnb_*",
          "lora_task_type", "truncation_mode", "packing_strategy", "eval_packing", "metric_for_best_model",
          "greater_is_better"});
  t.drop_all(
      "report_to run_name project trackio_* log_* logging_* *_to_print disable_tqdm include_* skip_memory_metrics "
      "hub_* debug",
      "The run folder gets the logs, and docs/watching.md says how to follow them.");
  t.drop_all(
      "vllm_* *attn_implementation *dtype cache_implementation use_cache use_liger_kernel liger_* torch_* tf32 "
      "*_full_eval cast_lm_head_to_fp32 *continuous_batching* use_transformers_paged ds3_* padding_free "
      "pad_to_multiple_of pad_token *_checkpointing_* activation_offloading per_device_eval_batch_size",
      "Troupe has its own kernels, sampler and batches, and keeps the trained weights in float32.");
  t.drop_all(
      "env.* do_* *trust_remote_code disable_dropout remove_unused_columns dataloader_* dataset_num_proc "
      "dataset_streaming streaming ddp_* fsdp_config* accelerator_config.* local_rank node_rank master_* rdzv_* "
      "standalone save_* eval_* use_cpu "
      "full_determinism auto_find_batch_size average_tokens_across_devices batch_eval_metrics prediction_loss_only "
      "ignore_* restore_callback_* enable_jit_checkpoint length_column_name train_sampling_strategy",
      "They belong to TRL's own machinery.");
}

}  // namespace

void translate_trl(Translation& translation) {
  translate_model(translation);
  const bool validates = translate_course(translation);
  translate_data(translation, validates);
  translate_optimizer(translation);
  const std::int64_t updates = translate_batches(translation);
  if (!is(translation, "sft")) translate_sampling(translation, validates);
  translate_algorithm(translation, updates);
  judge_the_rest(translation);
}

}  // namespace troupe
