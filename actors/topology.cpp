#include <algorithm>

#include <troupe/actors/job.hpp>
#include <troupe/actors/own_roles.hpp>
#include <troupe/actors/topology.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {

Topology::Topology(RunConfig config) : config_(std::move(config)) {}

Topology& Topology::trainers(int count) {
  config_.trainer.ranks = count;
  return *this;
}

Topology& Topology::rollout_workers(int count) {
  config_.rollout.workers = count;
  return *this;
}

Topology& Topology::colocate(bool take_turns) {
  config_.cluster.colocate = take_turns;
  return *this;
}

Topology& Topology::processes(const Processes& processes) {
  processes_ = processes;
  return *this;
}

Topology& Topology::reward(RewardFunction function) {
  reward_ = std::move(function);
  return *this;
}

Topology& Topology::tool(std::string schema, ToolFunction function) {
  tools_.push_back({.schema = std::move(schema), .function = std::move(function)});
  return *this;
}

Topology& Topology::tool(std::string schema, ToolFactory factory) {
  tools_.push_back({.schema = std::move(schema), .factory = std::move(factory)});
  return *this;
}

Topology& Topology::advantage(AdvantageFunction function) {
  own_.advantage = std::move(function);
  return *this;
}

Topology& Topology::loss(LossFunction function) {
  own_.loss = std::move(function);
  return *this;
}

Topology& Topology::listen(Listener listener) {
  listeners_.push_back(std::move(listener));
  return *this;
}

Topology& Topology::allow_changes(bool allow) {
  allow_changes_ = allow;
  return *this;
}

Topology& Topology::show_progress(bool show) {
  show_progress_ = show;
  return *this;
}

Topology& Topology::stop_on_signals(bool stop) {
  stop_on_signals_ = stop;
  return *this;
}

Topology& Topology::add(Role role) {
  roles_.push_back(std::move(role));
  return *this;
}

Topology& Topology::place(std::string role, Location location) {
  placed_.push_back({std::move(role), std::move(location)});
  return *this;
}

std::pair<RunConfig, JobOptions> Topology::prepare() const {
  JobOptions options{.reward = reward_,
                     .allow_changes = allow_changes_,
                     .show_progress = show_progress_,
                     .stop_on_signals = stop_on_signals_,
                     .tools = tools_,
                     .own = own_,
                     .listeners = listeners_,
                     .roles = roles_};
  RunConfig config = config_;
  config.composition = {.placed = placed_, .has_own_reward = reward_ != nullptr};
  for (const Role& role : roles_) {
    config.composition.roles.push_back(
        spec_of(role, processes_ && std::ranges::count(processes_->roles_, role.name, &Role::name) > 0));
  }
  for (const auto& [role, location] : placed_) {
    if (std::ranges::count(roles_, role, &Role::name) > 0)
      throw InputError("the role {} is your own, so set its location in place of calling place()", role);
    if (!processes_ && (location.where == Location::Where::own_processes || !location.hosts.empty())) {
      throw InputError("the role {} is to have processes of its own. Give the Topology a Processes", role);
    }
  }
  if (!processes_) return {config, options};

  if (own_.loss)
    throw InputError("other processes cannot get the loss of Topology::loss. Give it to Processes instead");
  options.own.loss = processes_->loss_;
  options.placement = place_on_hosts(completed(config));
  return {config, options};
}

RunResult Topology::run() const {
  const auto [config, options] = prepare();
  if (const auto& placement = options.placement; placement && show_progress_ && !config.cluster.hosts.empty())
    Terminal().line(describe_placement(config, *placement));
  return run_job(config, options);
}

std::string Topology::check() const {
  const auto [config, options] = prepare();
  return check_job(config, options, {}, options.placement.has_value());
}

}  // namespace troupe
