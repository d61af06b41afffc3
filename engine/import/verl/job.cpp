// Translates the model, the data, the sampling and the course of the run, and calls the other sections.

#include <algorithm>

#include <fmt/format.h>

#include <troupe/engine/import/verl/sections.hpp>

namespace troupe {
namespace verl {
namespace {

/// FSDP and Megatron each have their own names for LoRA's settings.
void translate_lora(Translation& t) {
  struct Lora {
    PeerSetting rank, alpha, targets;
  };
  Lora own{t.take({model("lora_rank")}, 0), t.take({model("lora_alpha")}, 16),
           t.take({model("target_modules")}, "all-linear")};
  Lora other{t.take({model("lora.rank")}, 0), t.take({model("lora.alpha")}, 32),
             t.take({model("lora.target_modules")}, "all-linear")};
  if (engine_of(t) == "megatron") std::swap(own, other);
  if (own.rank.whole() <= 0) {
    if (other.rank.whole() <= 0) return;
    assume_meant(t, other.rank, fmt::format("reads only {} with this job's engine", own.rank.name));
    own = other;
  }
  t.carry("lora.rank", own.rank);
  t.carry("lora.alpha", own.alpha);
  t.carry_targets(own.targets);
}

/// verl keeps some switches of its own among the overrides, and then has those of config.json in `model_config`.
void translate_overrides(Translation& t) {
  t.drop(t.take({model("override_config.*attn_implementation")}), "Troupe chooses its own kernels.");
  t.miss_unless(model("override_config.moe_config.*"), false, "Troupe does not have it.");
  for (const char* name : {"override_config.*dropout", "override_config.*_pdrop"})
    t.miss_unless(model(name), 0, "Troupe has no dropout.");
  const PeerSetting nested = t.take_object(model("override_config.model_config"));
  t.carry("model.config_overrides", nested.is_set() ? nested : t.take_object(model("override_config")));
}

void translate_model(Translation& t) {
  const PeerSetting path = t.take({model("path")});
  if (path.text().empty()) {
    t.miss(path, "The job names no model. Set model.path.");
  } else {
    t.carry("model.path", t.model_of(path.text()), {path});
  }
  translate_overrides(t);
  t.carry("model.chat_template", t.take({model("custom_chat_template")}));
  t.carry("model.template_arguments", t.take_object("data.apply_chat_template_kwargs"));
  const PeerSetting dtype = t.take({actor("*.dtype"), actor("*.param_dtype")}, "bfloat16");
  t.carry_choice("model.dtype", dtype,
                 {{"bfloat16", "auto"}, {"bf16", "auto"}, {"float32", "float32"}, {"fp32", "float32"}});
  translate_lora(t);
}

void translate_data(Translation& t) {
  for (const auto& [key, name, fallback] :
       {std::tuple("data.train", "data.train_files", "~/data/rlhf/gsm8k/train.parquet"),
        {"data.validation", "data.val_files", "~/data/rlhf/gsm8k/test.parquet"}}) {
    const PeerSetting files = t.take_or_null(name, fallback);
    std::vector<std::string> paths = files.texts();
    for (std::string& path : paths) path = t.path_of(path);
    if (!paths.empty()) t.carry(key, paths, {files});
  }
  t.carry("data.prompt_field", t.take({"data.prompt_key"}));
  t.carry("data.source_field", t.take({"data.reward_fn_key"}));
  t.carry("data.max_prompt_tokens", t.take({"data.max_prompt_length", rollout("prompt_length")}, 512));
  t.carry("data.shuffle", t.take({"data.shuffle"}));
  t.carry("run.seed", t.take({"data.seed"}));
  const PeerSetting filters = t.take({"data.filter_overlong_prompts"}),
                    truncation = t.take({"data.truncation"}, "error");
  const std::string reason = "Troupe skips a prompt that is too long, and never cuts one.";
  t.drop(filters, reason);
  filters.flag() || truncation.text() == "error" ? t.drop(truncation, reason) : t.miss(truncation, reason);
  if (const PeerSetting most = t.take({"data.val_max_samples"}, -1); most.whole() > 0)
    t.carry("validation.max_prompts", most);
}

void translate_sampling(Translation& t) {
  const auto carry_top_k = [&](const char* key, const PeerSetting& top_k) {
    t.carry(key, std::max<std::int64_t>(0, top_k.whole()), {top_k});
  };
  t.carry("rollout.max_new_tokens", response_length(t));
  t.carry("rollout.temperature", t.take({rollout("temperature")}));
  t.carry("rollout.top_p", t.take({rollout("top_p")}));
  carry_top_k("rollout.top_k", t.take({rollout("top_k")}, -1));
  t.carry("rollout.ignore_eos", t.take({rollout("ignore_eos")}));
  t.carry_choice("rollout.dtype", t.take({rollout("dtype")}, "bfloat16"),
                 {{"bfloat16", "auto"}, {"float16", "float16"}, {"float32", "float32"}});

  // verl's agent loop goes by the temperature alone.
  t.take({rollout("val_kwargs.do_sample")});
  const PeerSetting temperature = t.take({rollout("val_kwargs.temperature")}, 0),
                    top_k = t.take({rollout("val_kwargs.top_k")}, -1), top_p = t.take({rollout("val_kwargs.top_p")}, 1);
  t.carry("validation.samples", t.take({rollout("val_kwargs.n")}));
  t.carry("validation.temperature", temperature);
  if (temperature.number() == 0) return;
  carry_top_k("validation.top_k", top_k);
  t.carry("validation.top_p", top_p);
}

Batches translate_batches(Translation& t) {
  const PeerSetting prompts = t.take({"data.train_batch_size"}, 1024),
                    mini_batch = t.take({actor("ppo_mini_batch_size")}, 256);
  const std::int64_t each = std::min(prompts.count(), mini_batch.count()), updates = prompts.count() / each;
  t.carry("trainer.prompts_per_step", each, {each == mini_batch.count() ? mini_batch : prompts});
  t.carry("sync.every_steps", updates, {prompts});
  t.carry("sync.max_staleness", updates - 1, {prompts});
  if (prompts.count() % each != 0)
    t.miss(prompts, "A batch must be a whole number of mini-batches, so it was rounded down.");
  return {prompts, mini_batch, updates};
}

/// Each count of verl's steps becomes one of updates.
void translate_course(Translation& t, const Batches& batches) {
  const auto carry_steps = [&](const char* key, const PeerSetting& steps) {
    t.carry(key, std::max<std::int64_t>(0, steps.whole()) * batches.updates, {steps});
  };
  const PeerSetting epochs = t.take({"trainer.total_epochs"}, 30), steps = t.take({"trainer.total_training_steps"});
  steps.is_set() ? carry_steps("trainer.steps", steps) : t.carry("trainer.epochs", epochs);
  if (steps.is_set() && !epochs.given.empty())
    t.miss(epochs, "The run makes all its steps, where verl would stop after these epochs.");
  carry_steps("validation.every_steps", t.take({"trainer.test_freq"}, -1));
  t.carry("validation.at_start", t.take({"trainer.val_before_train"}));
  carry_steps("checkpoint.every_steps", t.take({"trainer.save_freq"}, -1));
  const PeerSetting keep = t.take({"trainer.max_actor_ckpt_to_keep"});
  t.carry("checkpoint.keep", keep.is_set() ? keep.value : Json(1'000'000), {keep});
  t.drop_all("trainer.default_local_dir",
             "Troupe cannot resume verl's checkpoints, so the run gets a folder of its own.");
}

}  // namespace

std::string engine_of(Translation& t) {
  const PeerSetting engine = t.take({"model_engine"});
  return engine.is_set() ? engine.text() : t.take({actor("strategy")}).text();
}

void assume_meant(Translation& t, const PeerSetting& setting, std::string_view what_verl_does) {
  t.assume(fmt::format("{} counts here, although verl 0.10 {}. To train as verl does, leave it out of the job.",
                       setting.name, what_verl_does));
}

}  // namespace verl

void translate_verl(Translation& translation) {
  verl::translate_model(translation);
  verl::translate_data(translation);
  verl::translate_sampling(translation);
  const verl::Batches batches = verl::translate_batches(translation);
  verl::translate_optimizer(translation, batches);
  verl::translate_course(translation, batches);
  verl::translate_algorithm(translation, batches);
  verl::translate_reward(translation);
  verl::translate_tools(translation);
  verl::translate_devices(translation);
  verl::judge_the_rest(translation);
}

}  // namespace troupe
