#include <algorithm>
#include <array>
#include <cmath>

#include <troupe/actors/own_roles.hpp>
#include <troupe/engine/config/sections/locate.hpp>
#include <troupe/engine/stages/stage_work.hpp>

namespace troupe {
namespace {

class FunctionSource final : public Source {
 public:
  explicit FunctionSource(std::function<Pick(std::int64_t)> function) : function_(std::move(function)) {}

  Pick next(std::int64_t index) override { return function_(index); }

 private:
  std::function<Pick(std::int64_t)> function_;
};

RoleKind kind_of(const Role& role) {
  if (role.source) return RoleKind::source;
  return role.stage ? RoleKind::stage : RoleKind::listener;
}

}  // namespace

SourceFactory source_of(std::function<Pick(std::int64_t, const Worker&)> function) {
  return [function = std::move(function)](const Worker& worker) {
    return std::make_unique<FunctionSource>([function, worker](std::int64_t index) { return function(index, worker); });
  };
}

RoleSpec spec_of(const Role& role, bool is_known_to_workers) {
  const auto require = [&](bool holds, std::string_view mend) {
    if (!holds) throw InputError("the role {} {}", to_text(role.name), mend);
  };
  require(std::ranges::count(std::array{role.source != nullptr, role.stage != nullptr, role.listener != nullptr},
                             true) == 1,
          "must have exactly one of source, stage and listener");
  require(role.deadline_seconds > 0 && std::isfinite(role.deadline_seconds), "must have a deadline above 0 seconds");
  Json model = role.model;
  locate_folder_or_name(model, {});
  RoleSpec spec{.name = role.name,
                .kind = kind_of(role),
                .count = role.count,
                .location = role.location,
                .deadline_seconds = role.deadline_seconds,
                .model = model,
                .data_sources = role.data_sources,
                .gives_rewards = role.gives_rewards};
  Location::Where& where = spec.location.where;
  if (where == Location::Where::automatic)
    where = is_known_to_workers || !role.location.hosts.empty() ? Location::Where::own_processes
                                                                : Location::Where::this_process;
  require(where == Location::Where::this_process || is_known_to_workers,
          "is to have processes of its own. Give it to Processes too, and give that to the Topology");
  return spec;
}

Role code_of(const RoleSpec& spec, std::vector<Role> own) {
  if (spec.is_built_in)
    return {.name = spec.name,
            .stage = [spec](Group& group, const Worker& worker) { run_built_in_stage(spec, *worker.model, group); }};
  const auto role = std::ranges::find(own, spec.name, &Role::name);
  if (role == own.end() || kind_of(*role) != spec.kind)
    throw Error("its program has no such role. Check cluster.program");
  return std::move(*role);
}

}  // namespace troupe
