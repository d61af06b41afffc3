// This file has the commands that read a run folder.

#include <algorithm>

#include <fmt/ranges.h>

#include "commands.hpp"
#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/report/page.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe::cli {

int report(const ReportArguments& arguments) {
  std::vector<fs::path> folders;
  folders.reserve(arguments.run_folders.size());
  for (const std::string& folder : arguments.run_folders) folders.push_back(resolve_path(folder, "."));
  const std::string page = report_page(folders);
  fs::path out = resolve_path(arguments.out.empty() ? report_name : arguments.out, ".");
  if (arguments.out.empty() && folders.size() == 1) out = folders.front() / report_name;
  if (fs::is_directory(out)) out /= report_name;
  if (fs::exists(out) && !is_report(out)) {
    throw InputError("{} exists, and is not a report. Give --out another file", out.string());
  }
  check_writable(out.parent_path(), "--out");
  fs::create_directories(out.parent_path());
  write_file(out, page);
  print(out.string());
  return 0;
}

int export_model(const ExportArguments& arguments) {
  const std::vector<Checkpoint> checkpoints = list_checkpoints(resolve_path(arguments.run_folder, "."));
  if (checkpoints.empty())
    throw InputError("{} has no checkpoint. Give the folder of a run that saved one", arguments.run_folder);
  std::optional<std::int64_t> step = arguments.step;
  if (arguments.best) step = best_checkpoint(resolve_path(arguments.run_folder, ".")).step;
  if (arguments.best && step < 0) {
    throw InputError("no checkpoint of {} was scored on held-out prompts. Leave out --best", arguments.run_folder);
  }
  Resume newest;
  if (!step) newest = newest_sound_checkpoint(resolve_path(arguments.run_folder, "."));
  for (const auto& damage : newest.damaged) Terminal().line("warning: " + damage.text);
  const auto chosen =
      std::ranges::find(checkpoints, newest.checkpoint ? newest.checkpoint->step : step.value_or(0), &Checkpoint::step);
  if (chosen == checkpoints.end()) {
    std::vector<std::int64_t> steps(checkpoints.size());
    std::ranges::transform(checkpoints, steps.begin(), &Checkpoint::step);
    throw InputError("{} has no checkpoint of that step. Give --step one of: {}", arguments.run_folder,
                     fmt::join(steps, ", "));
  }
  const fs::path out = resolve_path(arguments.out, ".");
  check_writable(out, "--out");
  if (fs::exists(out) && !fs::is_empty(out)) {
    throw InputError("{} exists already. Give --out a new or empty folder", out.string());
  }
  if (const std::string damage = step ? find_damage(chosen->folder) : ""; !damage.empty()) {
    throw InputError("{} is damaged: {}. Give --step another", chosen->folder.string(), damage);
  }
  if (!arguments.adapter) {
    chosen->export_to(out);
  } else if (chosen->has_adapters()) {
    chosen->export_adapter_to(out);
  } else {
    throw InputError("{} was trained without lora.rank, so it has no adapter. Leave out --adapter",
                     arguments.run_folder);
  }
  print(out.string());
  return 0;
}

}  // namespace troupe::cli
