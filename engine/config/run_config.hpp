#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/composition.hpp>
#include <troupe/engine/config/sections/agent.hpp>
#include <troupe/engine/config/sections/algorithm.hpp>
#include <troupe/engine/config/sections/data.hpp>
#include <troupe/engine/config/sections/model.hpp>
#include <troupe/engine/config/sections/reward.hpp>
#include <troupe/engine/config/sections/teacher.hpp>
#include <troupe/engine/config/sections/tools.hpp>

namespace troupe {

/// A run file as a struct: each member is the key of the same name in docs/run-file.md.
struct RunConfig {
  /// Sets every key to its default.
  RunConfig();

  ModelConfig model;

  struct Lora {
    std::int64_t rank{};
    double alpha{};
    std::vector<std::string> targets;

    bool operator==(const Lora&) const = default;
  } lora;

  DataConfig data;

  RewardConfig reward;

  ToolsConfig tools;
  AgentConfig agent;
  GatewayConfig gateway;

  AlgorithmConfig algorithm;
  TeacherConfig teacher;

  struct Critic {
    std::string path, revision;
    double learning_rate{}, clip{};
    std::int64_t warmup_steps{}, epochs{};

    bool operator==(const Critic&) const = default;
  } critic;

  struct Rollout {
    std::int64_t workers{}, tensor_parallel{}, max_new_tokens{}, top_k{};
    double temperature{}, top_p{}, min_p{}, deadline_seconds{};
    /// Both are 0 for "auto".
    std::int64_t max_sequences{};
    double kv_cache_mib{};
    std::vector<std::string> stop, offload;
    std::vector<std::int64_t> lengths;
    bool ignore_eos{};
    std::string dtype, quantization;
    /// Both are unset for "auto".
    std::optional<bool> update_in_place;
    std::optional<double> record_mib;
    /// Whether `kv_cache_mib` is a CPU's default, which may grow. It is no key.
    bool has_default_cache{};
  } rollout;

  struct Trainer {
    std::optional<std::int64_t> steps, epochs, decay_steps, threads;
    std::int64_t prompts_per_step{}, warmup_steps{}, ranks{}, tensor_parallel{};
    /// It is 0 for "auto", until the run is planned.
    std::int64_t micro_batch_tokens{};
    std::int64_t expert_parallel{}, context_parallel{};
    std::string optimizer, schedule, shard;
    std::vector<std::string> activation_checkpointing, offload;
    double learning_rate{}, warmup_ratio{}, weight_decay{}, max_grad_norm{}, adam_beta1{}, adam_beta2{}, adam_epsilon{};
    double gradient_bucket_mib{};
    bool gradient_as_bucket_view{};
  } trainer;

  struct Kernels {
    /// It is unset for "auto".
    std::optional<bool> use_tma;
  } kernels;

  struct Sync {
    std::optional<std::int64_t> max_staleness;
    std::int64_t every_steps{};
    bool partial_rollout{}, recompute_kv_cache{};
    double bucket_mib{};
    /// It is unset for "auto".
    std::optional<bool> delta;
  } sync;

  struct Validation {
    bool at_start{}, keep_best{};
    std::int64_t every_steps{}, samples{};
    std::optional<std::int64_t> max_prompts, top_k;
    std::optional<double> top_p, min_p;
    double temperature{}, pass_reward{};
    std::string pass_figure;
  } validation;

  struct Checkpoint {
    std::int64_t every_steps{}, keep{};
    std::string final_dtype;
  } checkpoint;

  struct Cluster {
    std::vector<std::string> hosts, ssh;
    /// It is unset for "auto".
    std::optional<std::int64_t> devices_per_host;
    std::optional<std::int64_t> port;
    std::string interface, program, offload_dir, secret_file;
    bool colocate{};
    double join_seconds{}, timeout_seconds{};
    std::int64_t max_restarts{};
    bool trusted_network{};
    /// Whether all roles are threads of one process. It is no key.
    bool is_one_process{};
  } cluster;

  struct Run {
    std::string dir;
    std::int64_t seed{}, log_groups_per_step{};
    std::optional<std::int64_t> threads;
    double stall_seconds{}, max_minutes{};
    bool deterministic{}, log_routes{};
  } run;

  /// Error messages call the configuration by this name.
  std::string source = "the run's settings";
  /// This is no key, and is internal. A Topology fills it in.
  Composition composition;
};

/// Reads a run file, then applies each `key.path=value` of `overrides`. Throws InputError.
RunConfig read_run_file(const std::filesystem::path& path, const std::vector<std::string>& overrides = {});

}  // namespace troupe
