#include <troupe/engine/config/keys.hpp>

namespace troupe {

std::vector<Key> keys_of(RunConfig& config) {
  constexpr auto same = Key::Resume::same, free = Key::Resume::may_change;
  const auto from = [](double min, double max = Rule().max) { return Rule{.min = min, .max = max}; };
  const auto positive = [](double max = Rule().max) { return Rule{.max = max, .above_min = true}; };
  const auto one_of = [](std::vector<std::string> choices) { return Rule{.choices = std::move(choices)}; };
  const Rule any, path{.text = Rule::Text::path};
  const Json unset;
  auto& [model, data, reward, algorithm, rollout, trainer, sync, validation, checkpoint, cluster, run, source] = config;
  return {
      {"model.path",
       &model.path,
       unset,
       {.text = Rule::Text::folder_or_name},
       same,
       "A Hugging Face folder, or the name of a model on the hub. Required."},
      {"model.device", &model.device, "auto", one_of({"auto", "cpu"}), free, "Where the model runs."},
      {"model.dtype", &model.dtype, "auto", one_of({"auto", "float32"}), same, "The trainer's precision."},
      {"model.random_weights", &model.random_weights, false, any, same,
       "Starts from weights drawn from `run.seed`. The folder then needs only its config and tokenizer."},

      {"data.train", &data.train, unset, path, free,
       "A JSON Lines file of prompts. Give this or `data.task`. A resume needs the same rows, wherever they are."},
      {"data.validation", &data.validation, unset, path, free,
       "A JSON Lines file of held-out prompts, scored before and after training."},
      {"data.task", &data.task, unset, one_of({"pick_word", "largest_digit"}), same,
       "A built-in task, with its own held-out prompts and reward."},
      {"data.prompt_field", &data.prompt_field, "prompt", any, same,
       "The field with the prompt: text, or a list of messages for the chat template."},
      {"data.answer_field", &data.answer_field, "answer", any, same, "The field that the reward compares with."},
      {"data.max_prompt_tokens", &data.max_prompt_tokens, 1024, from(1), same,
       "Longer prompts are skipped and counted, never cut. Shrinks to fit the model's context."},
      {"data.shuffle", &data.shuffle, true, any, same, "Gives each epoch its own order, from `run.seed`."},

      {"reward.type", &reward.type, unset, one_of({"exact", "number", "regex"}), same,
       "How a completion is scored. Required unless `data.task` is set."},
      {"reward.pattern", &reward.pattern, unset, any, same, "The PCRE2 pattern of the `regex` reward."},

      {"algorithm.name", &algorithm.name, "grpo", one_of({"grpo"}), same, "The objective."},
      {"algorithm.group_size", &algorithm.group_size, 8, from(1, 65536), same, "Completions per prompt."},

      {"rollout.workers", &rollout.workers, 1, from(1, 1024), free,
       "Samplers, each with its own weights and KV cache."},
      {"rollout.max_new_tokens", &rollout.max_new_tokens, 256, from(1), same, "The longest completion."},
      {"rollout.temperature", &rollout.temperature, 1.0, from(0.01, 100), same,
       "Divides the logits, in the sampler and in the trainer."},
      {"rollout.top_k", &rollout.top_k, 0, from(0), same, "Samples among this many likeliest tokens; 0 keeps all."},
      {"rollout.top_p", &rollout.top_p, 1.0, positive(1), same,
       "Samples among the likeliest tokens that hold this much probability."},
      {"rollout.stop", &rollout.stop, Json::array(), any, same,
       "Strings that end a completion. The reward sees the text before them."},
      {"rollout.ignore_eos", &rollout.ignore_eos, false, any, same, "Goes on past the model's end tokens."},
      {"rollout.dtype", &rollout.dtype, "auto", one_of({"auto", "float32", "bfloat16", "float16"}), same,
       "The sampler's weights are rounded to this before they travel, and so is `final/`. On a CPU it still computes "
       "in float32."},
      {"rollout.max_sequences", &rollout.max_sequences, 64, from(1), free,
       "Completions that a worker decodes at once."},
      {"rollout.kv_cache_mib", &rollout.kv_cache_mib, 2048.0, positive(1e7), free,
       "Each worker's budget for keys and values. Only the part in use takes up memory."},
      {"rollout.deadline_seconds", &rollout.deadline_seconds, 3600.0, positive(), free,
       "A group that its step has waited for this long is cancelled and issued again."},

      {"trainer.steps", &trainer.steps, unset, from(0), free, "Optimizer steps: 100, unless `trainer.epochs` is set."},
      {"trainer.epochs", &trainer.epochs, unset, from(1, 1e6), free,
       "Passes over the data, in place of `trainer.steps`."},
      {"trainer.prompts_per_step", &trainer.prompts_per_step, 4, from(1, 1e6), same, "Groups per step."},
      {"trainer.micro_batch_tokens", &trainer.micro_batch_tokens, 4096, from(1), free,
       "Tokens per forward and backward pass. Sets the trainer's memory, not its result."},
      {"trainer.optimizer", &trainer.optimizer, "adamw", one_of({"adamw", "sgd"}), same, "`sgd` has no momentum."},
      {"trainer.learning_rate", &trainer.learning_rate, 1e-6, from(0), same, "The rate after the warm-up."},
      {"trainer.warmup_steps", &trainer.warmup_steps, 0, from(0), same,
       "Step n of these uses n / `warmup_steps` of the rate."},
      {"trainer.schedule", &trainer.schedule, "constant", one_of({"constant", "linear", "cosine"}), same,
       "How the rate falls towards 0 after the warm-up."},
      {"trainer.decay_steps", &trainer.decay_steps, unset, from(1), same,
       "The last step of the decay: by default the run's last. Set it if you will extend the run."},
      {"trainer.weight_decay", &trainer.weight_decay, 0.0, from(0), same,
       "Decoupled weight decay of the matrices; norms and biases have none."},
      {"trainer.max_grad_norm", &trainer.max_grad_norm, 1.0, from(0), same, "Clips the gradient's norm; 0 does not."},
      {"trainer.adam_beta1", &trainer.adam_beta1, 0.9, from(0, 0.999999), same, "AdamW's decay of the mean."},
      {"trainer.adam_beta2", &trainer.adam_beta2, 0.999, from(0, 0.999999), same, "AdamW's decay of the variance."},
      {"trainer.adam_epsilon", &trainer.adam_epsilon, 1e-8, from(1e-30, 1), same, "Added to AdamW's denominator."},
      {"trainer.ranks", &trainer.ranks, 1, from(1, 1024), free,
       "Trainers, each with the whole model and a part of each step's tokens."},
      {"trainer.gradient_bucket_mib", &trainer.gradient_bucket_mib, 25.0, from(0.0001, 1e6), free,
       "The size of the buckets in which ranks sum their gradients, while the backward pass goes on."},
      {"trainer.gradient_as_bucket_view", &trainer.gradient_as_bucket_view, true, any, free,
       "Gradients lie in those buckets. If false they are copied in and out, which takes their memory twice."},

      {"sync.max_staleness", &sync.max_staleness, unset, from(0, 1e4), same,
       "How many versions behind the trainer a token may be: by default `sync.every_steps` + 1."},
      {"sync.every_steps", &sync.every_steps, 1, from(1, 1000), same,
       "Steps between two versions sent to the samplers."},
      {"sync.partial_rollout", &sync.partial_rollout, true, any, same,
       "Unfinished completions go on under new weights. If false, they finish under the old ones first."},
      {"sync.recompute_kv_cache", &sync.recompute_kv_cache, false, any, same,
       "Computes an unfinished completion's keys and values again under new weights, instead of keeping them."},
      {"sync.bucket_mib", &sync.bucket_mib, 64.0, from(0.0001, 4096), free,
       "The size of the buckets that weights travel in."},

      {"validation.at_start", &validation.at_start, true, any, free,
       "Scores the held-out prompts before training too."},
      {"validation.samples", &validation.samples, 1, from(1, 65536), free, "Completions per held-out prompt."},
      {"validation.temperature", &validation.temperature, 0.0, from(0, 100), free, "0 takes the likeliest token."},
      {"validation.max_prompts", &validation.max_prompts, unset, from(1), free,
       "Uses only the first held-out prompts."},

      {"checkpoint.every_steps", &checkpoint.every_steps, 50, from(0), free,
       "Steps between checkpoints; with 0, only at the end and on a signal."},
      {"checkpoint.keep", &checkpoint.keep, 2, from(1), free, "How many of the newest checkpoints stay."},

      {"cluster.hosts", &cluster.hosts, Json::array(), any, free,
       "Where `troupe launch` starts trainers and samplers, through ssh. With none, it starts them here."},
      {"cluster.devices_per_host",
       &cluster.devices_per_host,
       "auto",
       {.min = 1, .max = 1024, .or_auto = true},
       free,
       "Trainers and samplers that a host takes before the next is used. `auto` spreads them evenly."},
      {"cluster.interface", &cluster.interface, "auto", any, free,
       "The network interface between the hosts. `auto` is loopback on one host, and else the one that leads to the "
       "others."},
      {"cluster.ssh", &cluster.ssh, Json::array({"ssh", "-T", "-o", "BatchMode=yes"}), any, free,
       "The command that is given a host and a command line."},
      {"cluster.program", &cluster.program, unset, any, free,
       "The path of `troupe` on the other hosts: by default the one that it has here."},
      {"cluster.join_seconds", &cluster.join_seconds, 300.0, positive(), free,
       "Ends the job, naming them, if some of its processes have not joined after this long."},
      {"cluster.timeout_seconds", &cluster.timeout_seconds, 30.0, from(1), free,
       "A process or a transfer that is silent for this long counts as lost. Computing never silences one."},

      {"run.dir", &run.dir, unset, path, free,
       "The run folder: by default `runs/<the file's stem>` beside the run file."},
      {"run.seed", &run.seed, 0, from(0, 9e15), same, "Decides the data order, the samples and a built-in task."},
      {"run.threads", &run.threads, unset, from(1, 4096), free,
       "Cores for all roles on a host together: by default all that there are."},
      {"run.log_groups_per_step", &run.log_groups_per_step, 4, from(0), free,
       "Groups of each step written to `rollouts.jsonl`."},
      {"run.stall_seconds", &run.stall_seconds, 1800.0, positive(), free,
       "Ends the run, naming what it waits for, if no role makes progress for this long."},
  };
}

}  // namespace troupe
