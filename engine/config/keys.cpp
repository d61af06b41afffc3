#include <troupe/engine/config/declare.hpp>

namespace troupe {
namespace {

using namespace declare;

std::vector<Key> keys_of(RunConfig::Lora& lora) {
  return {
      {"lora.rank", &lora.rank, 0, from(0, 4096), same,
       "Freezes the model and trains adapters of this rank; 0 trains the whole model."},
      {"lora.alpha", &lora.alpha, 16.0, positive(), same, "An adapter's output is scaled by this over its rank."},
      {"lora.targets",
       &lora.targets,
       Json::array(),
       {},
       same,
       "The projections that get adapters, such as `q_proj`: by default all in the layers."},
  };
}

std::vector<Key> keys_of(RunConfig::Critic& critic) {
  return {
      {"critic.path", &critic.path, nullptr, folder_or_name(), same,
       "The language model or sequence classifier that [the critic](algorithms.md#ppo) starts from: by default "
       "`model.path`."},
      {"critic.revision", &critic.revision, nullptr, Rule{}, may_change,
       "Its branch, tag or commit on the hub: by default `main`."},
      {"critic.learning_rate", &critic.learning_rate, 1e-5, from(0), same,
       "The critic's rate, which is constant. The optimizer's other settings are the trainer's."},
      {"critic.warmup_steps", &critic.warmup_steps, 0, from(0), same,
       "These first steps train only the critic. The policy's schedule begins after them."},
      {"critic.epochs", &critic.epochs, 1, from(1, 100), same,
       "The critic's passes over a step's samples, each with an update."},
      {"critic.clip", &critic.clip, 0.5, from(0), same,
       "From its second pass on, a value gains nothing by moving further than this within a step; 0 sets no limit."},
  };
}

/// Returns the keys of the sections that say how the engine runs.
std::vector<Key> engine_keys(RunConfig& config) {
  auto& [model, lora, data, reward, tools, agent, gateway, algorithm, teacher, critic, rollout, trainer, kernels, sync,
         validation, checkpoint, cluster, run, source, composition] = config;
  return {
      {"rollout.workers", &rollout.workers, 1, from(1, 1024), may_change,
       "Samplers, each with its own weights and KV cache."},
      {"rollout.tensor_parallel", &rollout.tensor_parallel, 1, from(1, 1024), may_change,
       "The processes of each sampler, which [divide](parallelism.md#samplers) the heads, the MLPs and the "
       "vocabulary."},
      {"rollout.update_in_place", &rollout.update_in_place, "auto", Rule{.or_auto = true}, may_change,
       "A sampler holds one copy of the weights, and pauses while a version arrives. `auto` does so in one process on "
       "a "
       "CPU, and on a GPU where a second copy would starve the KV cache."},
      {"rollout.record_mib", &rollout.record_mib, "auto", or_auto(from(0, 1e7)), may_change,
       "The memory for the products that the trainer [takes from the sampler](training.md#one-forward-pass); 0 records "
       "none. `auto` is 2,048 or four times the model, whichever is more, but at most half of the memory that is "
       "left."},
      {"rollout.max_new_tokens", &rollout.max_new_tokens, 256, from(1), same,
       "The longest completion. With tools it counts all turns and outputs together, and with an agent all sampled "
       "tokens of an episode."},
      {"rollout.temperature", &rollout.temperature, 1.0, from(0.01, 100), same,
       "Divides the logits, in the sampler and in the trainer."},
      {"rollout.top_k", &rollout.top_k, 0, from(0), same, "Samples among this many likeliest tokens; 0 keeps all."},
      {"rollout.top_p", &rollout.top_p, 1.0, positive(1), same,
       "Samples among the likeliest tokens that hold this much probability."},
      {"rollout.min_p", &rollout.min_p, 0.0, from(0, 1), same,
       "Samples among the tokens with at least this share of the likeliest one's probability."},
      {"rollout.stop",
       &rollout.stop,
       Json::array(),
       {},
       same,
       "Strings that end a completion. A Python reward sees that string, and other rewards do not."},
      {"rollout.ignore_eos", &rollout.ignore_eos, false, {}, same, "Goes on past the model's end tokens."},
      {"rollout.lengths", &rollout.lengths, Json::array(), from(1), same,
       "For measuring speed: limits of length that the samples of row 0, row 1 and so on take in turn, over and over. "
       "`rollout.max_new_tokens` holds too."},
      {"rollout.dtype", &rollout.dtype, "auto", one_of({"auto", "float32", "bfloat16", "float16"}), same,
       "The sampler's weights are rounded to this before they travel. `auto` is `model.dtype`. It "
       "computes in float32, except with bfloat16 on a GPU."},
      {"rollout.quantization", &rollout.quantization, "none", one_of({"none", "int8"}), same,
       "On a CPU, the sampler decodes with a copy of its matrices in 8 bits, with a scale for each 64 weights."},
      {"rollout.offload", &rollout.offload, Json::array(), one_of({"parameters", "kv_cache"}), may_change,
       "What a sampler takes off its device while it has no work."},
      {"rollout.max_sequences", &rollout.max_sequences, "auto", or_auto(from(1)), may_change,
       "Completions that a worker decodes at once. `auto` is 64 on a CPU, or 32 for a hybrid without experts. On a GPU "
       "it is as many as the KV cache holds "
       "at their full length, up to 1,024."},
      {"rollout.kv_cache_mib", &rollout.kv_cache_mib, "auto", or_auto(positive(1e7)), may_change,
       "Each worker's budget for keys and values. `auto` is 2,048 on a CPU, which grows if one sequence needs more. "
       "Only the part in use takes up memory there. On a GPU it is the free memory that the weights and any trainer "
       "there leave."},
      {"rollout.deadline_seconds", &rollout.deadline_seconds, 3600.0, positive(), may_change,
       "A group that its step has waited for this long is cancelled and issued again."},

      {"trainer.steps", &trainer.steps, nullptr, from(0), may_change,
       "Optimizer steps: 100, unless `trainer.epochs` is set."},
      {"trainer.epochs", &trainer.epochs, nullptr, from(1, 1e6), may_change,
       "Passes over the data, in place of `trainer.steps`."},
      {"trainer.prompts_per_step", &trainer.prompts_per_step, 4, from(1, 1e6), same,
       "Groups per step; under `sft`, rows."},
      {"trainer.micro_batch_tokens", &trainer.micro_batch_tokens, "auto", or_auto(from(1)), may_change,
       "Tokens per forward and backward pass. Sets the trainer's memory, not its result. `auto` is 4,096 on a GPU. On "
       "a "
       "CPU it is one group, from 1,024 to 4,096, and less if memory is short."},
      {"trainer.optimizer", &trainer.optimizer, "adamw", one_of({"adamw", "sgd"}), same, "`sgd` has no momentum."},
      {"trainer.learning_rate", &trainer.learning_rate, 1e-6, from(0), same, "The rate after the warm-up."},
      {"trainer.warmup_steps", &trainer.warmup_steps, 0, from(0), same,
       "Step n of these uses n / `warmup_steps` of the rate."},
      {"trainer.warmup_ratio", &trainer.warmup_ratio, 0.0, from(0, 1), same,
       "The warm-up as a share of `trainer.decay_steps`, rounded up, in place of `trainer.warmup_steps`."},
      {"trainer.schedule", &trainer.schedule, "constant", one_of({"constant", "linear", "cosine"}), same,
       "How the rate falls towards 0 after the warm-up."},
      {"trainer.decay_steps", &trainer.decay_steps, nullptr, from(1), same,
       "The last step of the decay: by default the run's last. Set it if you will extend the run."},
      {"trainer.weight_decay", &trainer.weight_decay, 0.0, from(0), same,
       "Decoupled weight decay of the matrices; norms and biases have none."},
      {"trainer.max_grad_norm", &trainer.max_grad_norm, 1.0, from(0), same, "Clips the gradient's norm; 0 does not."},
      {"trainer.adam_beta1", &trainer.adam_beta1, 0.9, from(0, 0.999999), same, "AdamW's decay of the mean."},
      {"trainer.adam_beta2", &trainer.adam_beta2, 0.999, from(0, 0.999999), same, "AdamW's decay of the variance."},
      {"trainer.adam_epsilon", &trainer.adam_epsilon, 1e-8, from(1e-30, 1), same, "Added to AdamW's denominator."},
      {"trainer.ranks", &trainer.ranks, 1, from(1, 1024), may_change,
       "The number of all trainers. It is a multiple of `trainer.tensor_parallel` times `trainer.context_parallel`."},
      {"trainer.tensor_parallel", &trainer.tensor_parallel, 1, from(1, 1024), may_change,
       "Trainers that divide the heads, the MLP and the vocabulary of one replica."},
      {"trainer.context_parallel", &trainer.context_parallel, 1, from(1, 1024), may_change,
       "Trainers that [divide the tokens](parallelism.md#context) of each micro-batch, and so of one long trajectory."},
      {"trainer.expert_parallel", &trainer.expert_parallel, 1, from(1, 1024), may_change,
       "Trainers that [divide the experts](parallelism.md#experts). It takes no further ranks."},
      {"trainer.shard", &trainer.shard, "none", one_of({"none", "optimizer", "full"}), may_change,
       "What the replicas divide: nothing; gradients and optimizer state; or the parameters too."},
      {"trainer.threads", &trainer.threads, nullptr, from(1, 4096), may_change,
       "The most for each trainer. LibTorch's operators then always use that many, in place of a share of the cores "
       "that varies. `run.deterministic` sets it."},
      {"trainer.activation_checkpointing", &trainer.activation_checkpointing, Json::array(),
       one_of({"attention", "mlp", "norms", "layer"}), may_change,
       "What the backward pass computes again instead of keeping it. A CPU always does so for `norms`."},
      {"trainer.offload", &trainer.offload, Json::array(), one_of({"parameters", "optimizer"}), may_change,
       "What stays off the device: parameters and gradients between steps, and optimizer state always."},
      {"trainer.gradient_bucket_mib", &trainer.gradient_bucket_mib, 25.0, from(0.0001, 1e6), may_change,
       "The size of the buckets in which unsharded replicas sum their gradients, while the backward pass goes on."},
      {"trainer.gradient_as_bucket_view",
       &trainer.gradient_as_bucket_view,
       true,
       {},
       may_change,
       "Gradients lie in those buckets. If false they are copied in and out, which takes their memory twice."},

      {"kernels.use_tma",
       &kernels.use_tma,
       "auto",
       {.or_auto = true},
       may_change,
       "Whether a GPU's output layer runs on the Hopper kernel, or on cuBLAS in slices. `auto` takes the kernel where "
       "it can run, and `true` refuses a GPU where it cannot."},

      {"sync.max_staleness", &sync.max_staleness, nullptr, from(0, 1e4), same,
       "How many versions behind the trainer a token may be: by default `sync.every_steps` + 1."},
      {"sync.every_steps", &sync.every_steps, 1, from(1, 1000), same,
       "Steps between two versions sent to the samplers."},
      {"sync.partial_rollout",
       &sync.partial_rollout,
       true,
       {},
       same,
       "Unfinished completions go on under new weights. If false, they finish under the old ones first."},
      {"sync.recompute_kv_cache",
       &sync.recompute_kv_cache,
       false,
       {},
       same,
       "Computes an unfinished completion's keys and values again under new weights, instead of keeping them."},
      {"sync.bucket_mib", &sync.bucket_mib, 64.0, from(0.0001, 4096), may_change,
       "The size of the buckets that weights travel in. In one process on a CPU they have at most 8 MiB."},
      {"sync.delta", &sync.delta, "auto", Rule{.or_auto = true}, may_change,
       "Samplers in 16 bits get [only the weights that have changed](parallelism.md#delta-sync). `auto` does so over "
       "TCP."},

      {"validation.every_steps", &validation.every_steps, 50, from(0), may_change,
       "Steps between passes over the held-out prompts; with 0, only at the end."},
      {"validation.at_start",
       &validation.at_start,
       true,
       {},
       may_change,
       "Scores the held-out prompts before training too."},
      {"validation.samples", &validation.samples, 1, from(1, 65536), may_change, "Completions per held-out prompt."},
      {"validation.temperature", &validation.temperature, 0.0, from(0, 100), may_change,
       "0 takes the likeliest token; under `distill` it stands for `rollout.temperature`."},
      {"validation.top_k", &validation.top_k, nullptr, from(0), may_change,
       "Replaces `rollout.top_k` for held-out prompts."},
      {"validation.top_p", &validation.top_p, nullptr, positive(1), may_change,
       "Replaces `rollout.top_p` for held-out prompts."},
      {"validation.min_p", &validation.min_p, nullptr, from(0, 1), may_change,
       "Replaces `rollout.min_p` for held-out prompts."},
      {"validation.max_prompts", &validation.max_prompts, nullptr, from(1), may_change,
       "Uses only the first held-out prompts."},
      {"validation.pass_reward", &validation.pass_reward, 1.0, from(-1e9), may_change,
       "The lowest reward that counts as right, for pass@k."},
      {"validation.pass_figure",
       &validation.pass_figure,
       nullptr,
       {},
       may_change,
       "One of the reward's several parts, or a figure that it logs such as acc, which pass@k goes by in place of the "
       "sum."},
      {"validation.keep_best",
       &validation.keep_best,
       true,
       {},
       may_change,
       "Saves each version that is scored, and keeps the best beside `checkpoint.keep` others."},

      {"checkpoint.every_steps", &checkpoint.every_steps, 50, from(0), may_change,
       "Steps between checkpoints; with 0, only at the end and on a signal."},
      {"checkpoint.keep", &checkpoint.keep, 2, from(1), may_change, "How many of the newest checkpoints stay."},
      {"checkpoint.final_dtype", &checkpoint.final_dtype, "float32", one_of({"float32", "bfloat16", "float16"}),
       may_change, "The type of the weights in `final/`. With 16 bits, most of a small update is rounded away."},

      {"cluster.hosts",
       &cluster.hosts,
       Json::array(),
       {},
       may_change,
       "Where `troupe launch` starts trainers and samplers, through ssh. With none, it starts them here."},
      {"cluster.devices_per_host",
       &cluster.devices_per_host,
       "auto",
       {.min = 1, .max = 1024, .or_auto = true},
       may_change,
       "Trainers and samplers that a host takes before the next is used. `auto` spreads them evenly."},
      {"cluster.colocate",
       &cluster.colocate,
       false,
       {},
       may_change,
       "Trainer n and sampler n take turns on one device. An empty `offload` list then stands for all of its choices."},
      {"cluster.offload_dir", &cluster.offload_dir, nullptr, path(), may_change,
       "A folder on each host's disk for large data, and what is offloaded from a CPU: by default `$TMPDIR`, or else "
       "`/var/tmp`."},
      {"cluster.interface",
       &cluster.interface,
       "auto",
       {},
       may_change,
       "The network interface between the hosts. `auto` is shared memory alone on one host, and else the one that "
       "leads to the others."},
      {"cluster.trusted_network",
       &cluster.trusted_network,
       false,
       {},
       may_change,
       "Lets NCCL carry gradients between hosts over TCP, where its ports [ask for no "
       "secret](clusters.md#what-is-protected)."},
      {"cluster.ssh",
       &cluster.ssh,
       Json::array({"ssh", "-T", "-o", "BatchMode=yes"}),
       {},
       may_change,
       "The command that is given a host and a command line."},
      {"cluster.program",
       &cluster.program,
       nullptr,
       {},
       may_change,
       "The path of `troupe` on the other hosts: by default the one that it has here."},
      {"cluster.secret_file", &cluster.secret_file, nullptr, path(), may_change,
       "Under [torchrun](clusters.md#torchrun-and-kubernetes), a file with the job's secret, which each host has a "
       "copy of."},
      {"cluster.port", &cluster.port, nullptr, from(1, 65535), may_change,
       "The port of process 0. By default the system chooses one, and under torchrun it is `MASTER_PORT` + 1."},
      {"cluster.join_seconds", &cluster.join_seconds, 300.0, positive(), may_change,
       "Ends the job, naming them, if some of its processes have not joined after this long."},
      {"cluster.timeout_seconds", &cluster.timeout_seconds, 30.0, from(1), may_change,
       "A process or a transfer that is silent for this long counts as lost. Computing never silences one."},
      {"cluster.max_restarts", &cluster.max_restarts, 5, from(0), may_change,
       "How often each sampler, and the group of trainers, is restarted. One more failure ends the job."},

      {"run.dir", &run.dir, nullptr, path(), may_change,
       "The run folder: by default `runs/<the file's stem>` beside the run file."},
      {"run.seed", &run.seed, 0, from(0, 9e15), same, "Decides the data order, the samples and a built-in task."},
      {"run.deterministic",
       &run.deterministic,
       false,
       {},
       same,
       "Fixes which version samples which step, so that on a CPU the weights repeat bit for bit. "
       "`sync.partial_rollout` is then ignored."},
      {"run.max_minutes", &run.max_minutes, 0.0, from(0), may_change,
       "Saves and ends with status 0 once this command has run for so long; 0 does not."},
      {"run.threads", &run.threads, nullptr, from(1, 4096), may_change,
       "Cores for all roles on a host together: by default all that there are."},
      {"run.log_groups_per_step", &run.log_groups_per_step, 4, from(0), may_change,
       "Groups of each step written to `rollouts.jsonl`."},
      {"run.log_routes", &run.log_routes, false, Rule{}, may_change,
       "Those groups are written with the experts that each token went to."},
      {"run.stall_seconds", &run.stall_seconds, 1800.0, positive(), may_change,
       "If no role makes progress for this long, the groups that the run waits for are issued again. If there are "
       "none, or at their third try, it ends and names what it waited for."},
  };
}

}  // namespace

std::vector<Key> keys_of(RunConfig& config) {
  std::vector<Key> keys;
  for (const std::vector<Key>& section :
       {keys_of(config.model), keys_of(config.lora), keys_of(config.data), keys_of(config.reward),
        keys_of(config.tools), keys_of(config.agent), keys_of(config.gateway), keys_of(config.algorithm),
        keys_of(config.teacher), keys_of(config.critic), engine_keys(config)}) {
    keys.insert(keys.end(), section.begin(), section.end());
  }
  return keys;
}

}  // namespace troupe
