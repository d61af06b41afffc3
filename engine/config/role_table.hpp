#pragma once

#include <string_view>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/trajectory/group.hpp>

namespace troupe {

using RoleKind = RoleSpec::Kind;

inline constexpr const char *trainer_role = "trainer", *sampler_role = "rollout", *reward_role = "reward";
inline constexpr const char* follower_role = "rollout_follower";

/// What a job does when one of a role's workers is lost.
enum class Restart : std::uint8_t {
  never,
  alone,
  /// All roles start anew from the last checkpoint.
  together,
};

/// In these two functions, `supervised` says whether the job can start processes.
bool has_processes(const RoleSpec& role, bool supervised);
Restart restart_of(const RoleSpec& role, bool supervised);

/// Whether the role's workers hold a sampler's weights.
inline bool samples(RoleKind kind) { return kind == RoleKind::sampler || kind == RoleKind::follower; }
/// Returns which sampler a worker of such a role belongs to, and which of that one's tensor-parallel ranks it is.
std::pair<std::int64_t, std::int64_t> sampler_of(const RunConfig& config, RoleKind kind, std::int64_t rank);

bool has_device(const RoleSpec& role);
/// Whether a stage is to get the group of this task.
bool takes(const RoleSpec& role, const Task& task);
/// Whether any of the names stands for this data source. A final `*` stands for any ending.
bool names_source(const std::vector<std::string>& names, std::string_view source);
/// Returns the name of the role that runs a reward's part of the type `model`, counted among those parts from 0.
std::string reward_model_role(std::size_t index);

/// The roles that have workers, in the order in which a group passes them. The launcher, the supervisor, the
/// coordinator, the memory estimate and the logs all go by this table.
class RoleTable {
 public:
  /// Throws InputError for roles that cannot work together.
  explicit RoleTable(const RunConfig& config);

  auto begin() const { return roles_.begin(); }
  auto end() const { return roles_.end(); }

  /// Both return null if there is none.
  const RoleSpec* find(std::string_view name) const;
  const RoleSpec* first(RoleKind kind) const;
  const RoleSpec& at(std::string_view name) const;
  /// Counts the workers of all roles of that kind.
  std::int64_t count(RoleKind kind) const;
  /// Returns the trainers, the samplers and then the others, which is the order in which they get devices.
  std::vector<RoleSpec> by_device() const;
  bool has_teacher() const;
  /// Whether a program has added a source or a stage, which may drop groups.
  bool has_own_steps() const;

 private:
  std::vector<RoleSpec> roles_;
};

}  // namespace troupe
