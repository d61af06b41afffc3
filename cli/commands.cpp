#include "commands.hpp"

#include <troupe/actors/job.hpp>
#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/monitor/progress.hpp>
#include <troupe/engine/plan/plan.hpp>
#include <troupe/engine/report/page.hpp>
#include <troupe/engine/sources/data_files.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/models/peft_folder.hpp>

namespace troupe::cli {
namespace {

Topology topology_of(const RunConfig& config, const RunArguments& arguments) {
  return Topology(config).allow_changes(arguments.allow_changes).show_progress().stop_on_signals();
}

}  // namespace

void print(std::string_view text) {
  fmt::print("{}\n", printable_lines(text));
  std::fflush(stdout);
}

void print_json(const Json& line) { fmt::print("{}\n", line.dump(-1, ' ', true, Json::error_handler_t::replace)); }

int conclude(const RunConfig& config, const RunResult& result, bool as_json) {
  if (as_json) {
    print_json({{"run_dir", config.run.dir},
                {"step", result.step},
                {"model", result.final_model.empty() ? Json() : Json(result.final_model.string())}});
  }
  if (result.final_model.empty()) {
    if (result.signal == 0) Terminal().line("run.max_minutes is up");
    Terminal().line(result.step > 0 ? fmt::format("saved step {}. The same command goes on from there", result.step)
                                    : "stopped before the first step was finished");
    return result.signal == 0 ? 0 : 128 + result.signal;
  }
  const std::string summary =
      fmt::format("{}report: {}\ntrained model: {}", compare_validations(config.run.dir, result.step),
                  (fs::path(config.run.dir) / report_name).string(), result.final_model.string());
  as_json ? Terminal().line(summary) : print(summary);
  return 0;
}

int train(const RunArguments& arguments) {
  const RunConfig config = read_run_file(arguments.file, arguments.overrides);
  if (!config.cluster.hosts.empty())
    Terminal().line("warning: troupe train uses only this host. troupe launch uses cluster.hosts");
  return conclude(config, topology_of(config, arguments).run(), arguments.json);
}

int launch(const RunArguments& arguments, const Processes& processes) {
  const RunConfig config = read_run_file(arguments.file, arguments.overrides);
  return conclude(config, topology_of(config, arguments).processes(processes).run(), arguments.json);
}

int check(const CheckArguments& arguments) {
  const RunConfig config = read_run_file(arguments.file, arguments.overrides);
  // Only `troupe launch` uses hosts.
  print(
      check_job(config, {.allow_changes = arguments.allow_changes}, arguments.hardware, !config.cluster.hosts.empty()));
  return 0;
}

int fetch(const RunArguments& arguments) {
  RunConfig config = read_run_file(arguments.file, arguments.overrides);
  // A host that only downloads need not have a GPU that works.
  config.model.device = "cpu";
  config = completed(config);
  const fs::path model = locate_model(config.model.path, config.model.revision);
  print(model.string());
  if (has_adapter(model) && !fs::exists(model / "config.json")) print(locate_base_model(model).string());
  for (const RoleSpec& role : RoleTable(config)) {
    if (!role.model.empty()) print(locate_model(role.model, role.revision).string());
  }
  if (!config.critic.path.empty()) print(locate_model(config.critic.path, config.critic.revision).string());
  for (const fs::path& file : fetch_data(config.data)) print(file.string());
  return 0;
}

}  // namespace troupe::cli
