#include <algorithm>
#include <set>

#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/role_table.hpp>
#include <troupe/engine/config/sections/parts.hpp>

namespace troupe {
namespace {

using Where = Location::Where;
constexpr std::int64_t max_workers = 1024;
constexpr std::size_t max_roles = 256, max_name_bytes = 40;

std::vector<RoleSpec> reward_models(const RunConfig& config, const Require& require) {
  std::vector<RoleSpec> roles;
  if (config.composition.has_own_reward) return roles;
  for (const RewardConfig& part : parts_of(config.reward, require)) {
    if (part.type != "model") continue;
    roles.push_back({.name = reward_model_role(roles.size()),
                     .count = part.workers.value_or(1),
                     .deadline_seconds = config.rollout.deadline_seconds,
                     .model = part.path,
                     .revision = part.revision,
                     .head = RoleSpec::Head::value,
                     .data_sources = part.data_source,
                     .is_built_in = true});
  }
  return roles;
}

/// A row goes to the first teacher that names its source, or else to the one that names none.
std::vector<RoleSpec> teachers(const RunConfig& config, const Require& require) {
  const std::vector<TeacherConfig> parts = parts_of(config.teacher, require);
  std::vector<RoleSpec> roles;
  for (const TeacherConfig& part : parts) {
    RoleSpec& role = roles.emplace_back(RoleSpec{.name = part.name,
                                                 .count = part.workers,
                                                 .deadline_seconds = config.rollout.deadline_seconds,
                                                 .model = part.path,
                                                 .revision = part.revision,
                                                 .head = RoleSpec::Head::vocabulary,
                                                 .data_sources = part.data_source,
                                                 .is_built_in = true,
                                                 .weight = part.weight});
    for (const TeacherConfig& other : parts) {
      if (&other < &part || part.data_source.empty())
        std::ranges::copy(other.data_source, std::back_inserter(role.other_sources));
    }
  }
  return roles;
}

void check_name(const std::string& name, const Require& require) {
  const auto is_plain = [](char c) { return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_'; };
  require(!name.empty() && name.size() <= max_name_bytes && std::ranges::all_of(name, is_plain),
          fmt::format("{} is no name for a role. Use up to {} small letters, digits and underscores", to_text(name),
                      max_name_bytes));
  require(!lists({"coordinator", "monitor", "loader", "tracker", "rendezvous", "checkpoint", "checkpoint_engine",
                  "checkpoint_writer", "tool", "agent", "gateway", "listener"},
                 name),
          fmt::format("Troupe has an actor named {} itself. Give the role another name", name));
}

void check(const RoleSpec& role, const Require& require) {
  check_name(role.name, require);
  const auto demand = [&](bool holds, std::string_view mend) {
    require(holds, fmt::format("the role {} {}", role.name, mend));
  };
  const auto& [where, hosts, devices] = role.location;
  demand(role.count >= 1 && role.count <= max_workers, fmt::format("must have from 1 to {} workers", max_workers));
  demand(role.kind != RoleKind::source || role.count == 1,
         "is a source, whose tasks have one order. Give it one worker");
  demand(role.kind == RoleKind::stage || (role.model.empty() && role.data_sources.empty()),
         "has a model or data sources, which only a stage can");
  demand(hosts.empty() || where != Where::this_process, "cannot run both in this process and on hosts");
  demand(std::ssize(hosts) <= role.count, "has more hosts than workers");
  for (const std::string& host : hosts)
    demand(is_host_name(host), fmt::format("has {} among its hosts, which is no host name", to_text(host)));
  demand(std::ranges::all_of(devices, [](std::int64_t device) { return device >= 0 && device < max_workers; }),
         fmt::format("must have devices from 0 to {}", max_workers - 1));
}

}  // namespace

bool has_processes(const RoleSpec& role, bool supervised) {
  return supervised && role.location.where != Where::this_process;
}

Restart restart_of(const RoleSpec& role, bool supervised) {
  // A thread that has failed may leave a trainer's or a sampler's peers, or its GPU, in any state.
  const bool needs_process = role.kind == RoleKind::trainer || samples(role.kind);
  if (role.kind == RoleKind::reward || (needs_process && !has_processes(role, supervised))) return Restart::never;
  return role.kind == RoleKind::trainer ? Restart::together : Restart::alone;
}

std::pair<std::int64_t, std::int64_t> sampler_of(const RunConfig& config, RoleKind kind, std::int64_t rank) {
  if (kind == RoleKind::sampler) return {rank, 0};
  const std::int64_t followers = config.rollout.tensor_parallel - 1;
  return {rank / followers, 1 + rank % followers};
}

bool has_device(const RoleSpec& role) {
  return role.kind == RoleKind::trainer || samples(role.kind) || !role.model.empty() || !role.location.devices.empty();
}

bool names_source(const std::vector<std::string>& names, std::string_view source) {
  return std::ranges::any_of(names, [&](std::string_view name) {
    return name.ends_with('*') ? source.starts_with(name.substr(0, name.size() - 1)) : source == name;
  });
}

bool takes(const RoleSpec& role, const Task& task) {
  return (role.data_sources.empty() || names_source(role.data_sources, task.source)) &&
         !names_source(role.other_sources, task.source);
}

std::string reward_model_role(std::size_t index) {
  return index == 0 ? "reward_model" : fmt::format("reward_model_{}", index + 1);
}

RoleTable::RoleTable(const RunConfig& config) {
  const Require require{config.source};
  const auto add = [&](const std::vector<RoleSpec>& roles) { roles_.insert(roles_.end(), roles.begin(), roles.end()); };
  const auto add_own = [&](RoleKind kind) {
    std::ranges::copy_if(config.composition.roles, std::back_inserter(roles_),
                         [&](const RoleSpec& role) { return role.kind == kind; });
  };
  add_own(RoleKind::source);
  if (!is_supervised_learning(config)) {
    roles_.push_back({sampler_role, RoleKind::sampler, config.rollout.workers});
    add(reward_models(config, require));
    roles_.push_back({reward_role, RoleKind::reward, 1, {Where::this_process}});
    add(teachers(config, require));
  }
  add_own(RoleKind::stage);
  roles_.push_back({trainer_role, RoleKind::trainer, config.trainer.ranks});
  add_own(RoleKind::listener);

  require(roles_.size() <= max_roles, fmt::format("a job can have at most {} roles", max_roles));
  for (const auto& [name, location] : config.composition.placed) {
    const auto role = std::ranges::find(roles_, name, &RoleSpec::name);
    require(role != roles_.end(), fmt::format("the job has no role {} to place", to_text(name)));
    require(role->kind != RoleKind::reward,
            "the reward's actor stays in this process. A stage can score samples elsewhere");
    role->location = location;
  }
  if (const RoleSpec* leaders = first(RoleKind::sampler); leaders != nullptr && config.rollout.tensor_parallel > 1)
    roles_.push_back(
        {follower_role, RoleKind::follower, leaders->count * (config.rollout.tensor_parallel - 1), leaders->location});
  std::set<std::string> names{sampler_role, reward_role, trainer_role};
  for (const RoleSpec& role : roles_) {
    check(role, require);
    const bool is_fixed =
        role.kind == RoleKind::sampler || role.kind == RoleKind::reward || role.kind == RoleKind::trainer;
    require(is_fixed || names.insert(role.name).second,
            fmt::format("two roles are named {}. Give each a name of its own", role.name));
  }
  require(count(RoleKind::source) <= 1, "a job has one source. Let that mix the tasks of the others");
  require(count(RoleKind::source) == 0 || !config.trainer.epochs,
          "a source of your own has no epochs. Set trainer.steps in place of trainer.epochs");
  const RoleSpec* samplers = first(RoleKind::sampler);
  require(!config.cluster.colocate || samplers == nullptr || samplers->location == first(RoleKind::trainer)->location,
          "with cluster.colocate, trainers and samplers share their devices. Place both alike");
}

const RoleSpec* RoleTable::find(std::string_view name) const {
  const auto found = std::ranges::find(roles_, name, &RoleSpec::name);
  return found == roles_.end() ? nullptr : &*found;
}

const RoleSpec* RoleTable::first(RoleKind kind) const {
  const auto found = std::ranges::find(roles_, kind, &RoleSpec::kind);
  return found == roles_.end() ? nullptr : &*found;
}

const RoleSpec& RoleTable::at(std::string_view name) const {
  const RoleSpec* role = find(name);
  if (role == nullptr) throw InputError("the job has no role {}", to_text(name));
  return *role;
}

std::int64_t RoleTable::count(RoleKind kind) const {
  std::int64_t workers = 0;
  for (const RoleSpec& role : roles_) workers += role.kind == kind ? role.count : 0;
  return workers;
}

std::vector<RoleSpec> RoleTable::by_device() const {
  std::vector<RoleSpec> roles = roles_;
  std::ranges::stable_sort(
      roles, {}, [](const RoleSpec& role) { return std::pair(role.kind != RoleKind::trainer, !samples(role.kind)); });
  return roles;
}

bool RoleTable::has_teacher() const {
  return std::ranges::any_of(
      roles_, [](const RoleSpec& role) { return role.is_built_in && role.head == RoleSpec::Head::vocabulary; });
}

bool RoleTable::has_own_steps() const {
  return std::ranges::any_of(roles_, [](const RoleSpec& role) {
    return role.kind == RoleKind::source || (role.kind == RoleKind::stage && !role.is_built_in);
  });
}

}  // namespace troupe
