#include "commands.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/cluster/placement.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/data/read_rows.hpp>
#include <troupe/engine/data/sources.hpp>
#include <troupe/engine/monitor/progress.hpp>
#include <troupe/engine/report/page.hpp>
#include <troupe/engine/run/held_out.hpp>
#include <troupe/engine/run/inference.hpp>
#include <troupe/engine/run/plan.hpp>
#include <troupe/engine/run/reward_trial.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/io/text/template_arguments.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::cli {
namespace {

void print(std::string_view text) {
  fmt::print("{}\n", printable_lines(text));
  std::fflush(stdout);
}

Topology topology_of(const RunConfig& config, const RunArguments& arguments) {
  return Topology(config).allow_changes(arguments.allow_changes).show_progress().stop_on_signals();
}

Model open_for_inference(const ModelArguments& arguments) {
  const std::string &name = arguments.model, &variables = arguments.config.model.template_arguments.text;
  if (!variables.empty())
    check_template_arguments(parse_json(variables, "--template-arguments"), "--template-arguments");
  use_caching_allocator();
  use_threads(available_cores());
  Model model = open_model(locate_model(name.starts_with('~') ? resolve_path(name, ".").string() : name));
  model.template_arguments = variables;
  return model;
}

/// Fills the config in.
c10::Device device_for_inference(RunConfig& config) {
  choose_device(config);
  const OpenDevice opened = open_device(config, 0);
  for (const std::string& warning : opened.warnings) Terminal().line("warning: " + warning);
  return opened.device;
}

std::vector<Row> rows_of(const GenerateArguments& arguments) {
  std::vector<Row> rows;
  if (!arguments.data.empty()) {
    const RowStore file = read_rows({arguments.data}, arguments.config, {});
    for (std::int64_t row = 0; row < file.size(); ++row) rows.push_back(file.at(row));
  }
  for (const std::string& prompt : arguments.prompts) rows.push_back({prompt, "", "--prompt"});
  if (rows.empty()) throw InputError("there is no prompt. Give --prompt TEXT or --data FILE.jsonl");
  for (Row& row : rows) {
    if (arguments.chat && row.prompt.is_string())
      row.prompt = Json::array({{{"role", "user"}, {"content", row.prompt}}});
  }
  return rows;
}

}  // namespace

void print_json(const Json& line) { fmt::print("{}\n", line.dump(-1, ' ', true, Json::error_handler_t::replace)); }

int conclude(const RunConfig& config, const RunResult& result) {
  if (result.final_model.empty()) {
    if (result.signal == 0) Terminal().line("run.max_minutes is up");
    Terminal().line(result.step > 0 ? fmt::format("saved step {}. The same command goes on from there", result.step)
                                    : "stopped before the first step was finished");
    return result.signal == 0 ? 0 : 128 + result.signal;
  }
  print(fmt::format("{}report: {}\ntrained model: {}", compare_validations(config.run.dir, result.step),
                    (fs::path(config.run.dir) / report_name).string(), result.final_model.string()));
  return 0;
}

int train(const RunArguments& arguments) {
  const RunConfig config = read_run_file(arguments.file, arguments.overrides);
  if (!config.cluster.hosts.empty())
    Terminal().line("warning: troupe train uses only this host. troupe launch uses cluster.hosts");
  return conclude(config, topology_of(config, arguments).run());
}

int launch(const RunArguments& arguments, const Processes& processes) {
  const RunConfig config = read_run_file(arguments.file, arguments.overrides);
  return conclude(config, topology_of(config, arguments).processes(processes).run());
}

int check(const CheckArguments& arguments) {
  RunConfig given = read_run_file(arguments.file, arguments.overrides);
  const Plan plan = make_plan(given, {.allow_changes = arguments.allow_changes});
  const RunConfig& config = plan.config;
  Hardware hardware = arguments.hardware;
  if (hardware.device_gib && given.model.device == "auto") given.model.device = "cuda";
  if (const auto& gpus = gpu::inventory().devices; uses_gpu(config) && !hardware.device_gib && !gpus.empty()) {
    hardware.device_gib = std::ranges::min(gpus, {}, &gpu::DeviceInfo::memory_mib).memory_mib / 1024;
    if (config.cluster.hosts.empty()) {
      hardware.gpus = gpus.size();
      require_devices(config);
      if (config.kernels.use_tma.value_or(false))
        require_kernels(config, plan.model.spec.width, open_device(config, 0).device);
    }
  }
  const Placement placement = place_on_hosts(plan.config);
  choose_network(plan.config, placement.several_hosts);
  const std::string trial = try_reward(plan);
  print(describe_plan(plan));
  print(trial);
  if (!plan.config.cluster.hosts.empty()) print(describe_placement(plan.config, placement));
  print(describe_memory(completed(given), workload_of(plan), hardware));
  for (const std::string& warning : host_warnings(plan.config)) print("warning: " + warning);
  if (const std::string unused = unused_gpus_warning(config, host_name(), visible_gpus()); !unused.empty()) {
    print("warning: " + unused);
  }
  return 0;
}

int fetch(const RunArguments& arguments) {
  RunConfig config = read_run_file(arguments.file, arguments.overrides);
  // A host that only downloads need not have a GPU that works.
  config.model.device = "cpu";
  config = completed(config);
  print(locate_model(config.model.path).string());
  for (const fs::path& file : fetch_data(config.data)) print(file.string());
  return 0;
}

int generate(const GenerateArguments& arguments) {
  if (arguments.temperature > 0 && arguments.temperature < lowest_temperature) {
    throw InputError("--temperature is under {}. Use 0 for the likeliest token", lowest_temperature);
  }
  const std::vector<Row> rows = rows_of(arguments);
  RunConfig config = arguments.config;
  const c10::Device device = device_for_inference(config);
  const Model model = open_for_inference(arguments);
  const bool several = rows.size() > 1 || arguments.config.algorithm.group_size > 1;
  troupe::generate(model, rows, config, device, arguments.temperature, [&](const Group& group) {
    for (std::size_t i = 0; i < group.samples.size(); ++i) {
      const Sample& sample = group.samples[i];
      if (arguments.json) {
        print_json({{"row", group.request.row},
                    {"sample", i},
                    {"text", sample.text},
                    {"stop", name_of(sample.stop)},
                    {"prompt_ids", group.request.prompt},
                    {"completion_ids", sample.tokens},
                    {"logprobs", sample.logprobs}});
      } else {
        print(several ? fmt::format("--- row {}, sample {}\n{}", group.request.row, i, sample.text) : sample.text);
      }
    }
  });
  return 0;
}

int logprobs(const ModelArguments& arguments) {
  std::vector<Row> rows;
  read_jsonl(arguments.data, [&](const JsonRow& line) {
    constexpr std::string_view mend = R"(Give each row a "prompt" and a "completion")";
    rows.push_back({prompt_of(line, "prompt", mend), line.field_as_written("completion", mend), line.where});
  });
  RunConfig config = arguments.config;
  const c10::Device device = device_for_inference(config);
  score_texts(open_for_inference(arguments), rows, config, device, arguments.temperature, [](const ScoredText& text) {
    print_json({{"prompt_ids", text.prompt_ids}, {"completion_ids", text.completion_ids}, {"logprobs", text.logprobs}});
  });
  return 0;
}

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
