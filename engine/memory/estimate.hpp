#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/plan/setup.hpp>

/// This file works out each role's peak memory from shapes alone. It follows what the roles allocate, so a change there
/// needs one here; `scripts/bench memory predict` compares the two.
namespace troupe {

/// What decides a run's memory beside its settings.
struct Workload {
  ModelSpec spec;
  PromptSizes prompts;
  /// These are the steps that the run starts after and ends with.
  std::int64_t first_step = 0, last_step = 0;
  bool has_episodes = false;
  /// This is the size of the tensors that the first process keeps for the exports.
  double carried_mib = 0;
  std::optional<ModelSpec> critic;
  /// The key is the role.
  std::map<std::string, ModelSpec> stage_models;
};

Workload workload_of(const Setup& setup);

/// Returns `config` as a sampler on a GPU uses it. There the KV cache takes all its memory from the start, so
/// rollout.max_sequences is lowered to the number of sequences that the run can have in flight.
RunConfig limited_to_work(RunConfig config, const Workload& workload);

struct MemoryUse {
  enum class Kind : std::uint8_t {
    /// It lies on the role's device for the whole run.
    device,
    /// It is there only while the role computes.
    turn,
    /// It lies in the host's memory, whatever the device.
    host,
    /// It belongs to another process, and this one has mapped it.
    mapped,
    /// It holds code and tables, once for each process.
    program,
  };

  std::string_view what;
  double mib = 0;
  Kind kind = Kind::device;
};

struct RoleMemory {
  std::vector<MemoryUse> uses;
  /// This much more lies on the disk, or for an accelerator in the host's memory.
  double offloaded_mib = 0;

  double of(MemoryUse::Kind kind) const;
  double of(std::string_view what) const;
  /// Returns the peak of the role's own process.
  double total() const;
};

/// These functions and MemoryEstimate need a `config` that is completed and has no `auto` left.
RoleMemory trainer_memory(const RunConfig& config, const Workload& workload);
RoleMemory rollout_memory(const RunConfig& config, const Workload& workload);

/// Estimates a worker of any role. For a program's own role it counts only Troupe's part, and the role's model.
RoleMemory role_memory(const RunConfig& config, const Workload& workload, const RoleSpec& role);

/// Returns the role of each worker on each accelerator. They share this many `gpus`; with 0, there are enough.
std::vector<std::vector<RoleSpec>> roles_by_device(const RunConfig& config, std::size_t gpus);

struct MemoryEstimate {
  /// The roles share this many `gpus`; with 0, each has an accelerator.
  MemoryEstimate(const RunConfig& config, const Workload& workload, std::size_t gpus = 0);

  /// Each role has the figures of its largest worker. The reward is part of process 0, the head.
  std::map<std::string, RoleMemory> roles;
  RoleMemory head;
  /// This is the peak of all roles in one process, without the recording, which takes only memory that is left.
  double one_process = 0;
  /// This is the peak of the fullest host under `troupe launch`, on CPUs.
  double fullest_host = 0;
  /// These two are for runs on accelerators.
  double fullest_device = 0, fullest_accelerator_host = 0;
};

}  // namespace troupe
