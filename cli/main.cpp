#include <cstdio>
#include <cstdlib>
#include <functional>
#include <variant>

#include <CLI/CLI.hpp>

#include "commands.hpp"
#include "completion.hpp"
#include <troupe/engine/config/reference.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/exit.hpp>

namespace troupe::cli {
namespace {

using Action = std::function<int()>;

struct Command {
  const char *name, *help;
  /// The example holds the arguments that follow the command's name.
  const char* example;
};

/// Adds a subcommand that, once parsed, leaves `function` with its arguments in `action`.
template <class Arguments>
std::pair<CLI::App*, Arguments*> add_command(CLI::App& app, Action& action, Command command, auto function) {
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* parser = app.add_subcommand(command.name, command.help);
  parser->footer(fmt::format("EXAMPLE:\n  troupe {} {}", command.name, command.example));
  parser->callback([&action, function, arguments] { action = [=] { return function(*arguments); }; });
  return {parser, arguments.get()};
}

template <class Arguments = RunArguments>
std::pair<CLI::App*, Arguments*> add_run_command(CLI::App& app, Action& action, Command command, auto function) {
  const auto [parser, arguments] = add_command<Arguments>(app, action, command, function);
  parser->add_option("RUN.json", arguments->file, "The run file")->required();
  parser->add_option("--set", arguments->overrides, "Sets a key; the value is JSON, or else a string")
      ->type_name("KEY.PATH=VALUE")
      ->allow_extra_args(false);
  if (parser->get_name() != "fetch" && parser->get_name() != "eval")
    parser->add_flag("--allow-changes", arguments->allow_changes, "Resumes although the settings differ");
  if (parser->get_name() == "train" || parser->get_name() == "launch")
    parser->add_flag("--json", arguments->json, "Prints the run folder, the step and the trained model as JSON");
  return {parser, arguments};
}

void add_worker(CLI::App& app, Action& action) {
  const Command command{
      "worker", "One process of a job under srun or mpirun; by itself, joins a running job as a sampler", "run.json"};
  const auto [parser, arguments] = add_run_command<WorkerArguments>(app, action, command, worker);
  parser->add_option("--invitation", arguments->invitation,
                     "A copy of the job's invitation.json, or - for stdin. The run file is then not read");
}

/// Unlike CLI::Range, this refuses NaN.
CLI::Validator between(double min, double max) {
  const std::string range = fmt::format("from {} to {}", min, max);
  const auto check = [=](const std::string& text) {
    const double value = std::strtod(text.c_str(), nullptr);
    return value >= min && value <= max ? "" : fmt::format("{} is not {}", text, range);
  };
  return {check, range};
}

void add_check(CLI::App& app, Action& action) {
  const auto [parser, arguments] = add_run_command<CheckArguments>(
      app, action,
      {"check", "Checks a run without training, and prints its plan, its roles and its memory",
       "run.json --device-gib 80"},
      check);
  parser->add_option("--host-gib", arguments->hardware.host_gib, "The memory of each host; by default this one's")
      ->check(between(1e-3, 1e6));
  parser
      ->add_option("--device-gib", arguments->hardware.device_gib, "Plans for accelerators with this much memory each")
      ->check(between(1e-3, 1e6));
  parser->add_option("--gpus", arguments->hardware.gpus, "Plans for so many accelerators; by default one for each role")
      ->check(between(1, 1e6))
      ->default_str("");
}

void add_temperature(CLI::App& parser, ModelArguments& arguments, double min) {
  parser.add_option("--temperature", arguments.temperature, "Divides the logits")->check(between(min, 100));
}

void add_model_options(CLI::App& parser, ModelArguments& arguments) {
  parser.add_option("--model", arguments.model, "A Hugging Face folder, or a name on the hub")->required();
  parser.add_option("--device", arguments.config.model.device, "As model.device")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  parser.add_option("--dtype", arguments.config.model.dtype, "As model.dtype")
      ->check(CLI::IsMember({"auto", "float32", "bfloat16"}));
  parser.add_option("--template-arguments", arguments.config.model.template_arguments.text,
                    "As model.template_arguments, in JSON");
}

void add_sampler_options(CLI::App& parser, RunConfig& config) {
  parser.add_option("--kv-cache-mib", config.rollout.kv_cache_mib, "As rollout.kv_cache_mib")
      ->check(between(1e-3, 1e7))
      ->default_str("auto");
  parser.add_option("--quantization", config.rollout.quantization, "As rollout.quantization")
      ->check(CLI::IsMember({"none", "int8"}));
  parser.add_option("--seed", config.run.seed, "Decides the samples");
}

void add_serve(CLI::App& app, Action& action) {
  const auto [parser, arguments] = add_command<ServeArguments>(
      app, action,
      {"serve", "Answers OpenAI's and Anthropic's clients, without training", "--model runs/run/final --port 8000"},
      serve);
  RunConfig& config = arguments->config;
  GatewayConfig& gateway = config.gateway;
  gateway.port = 8000;
  add_model_options(*parser, *arguments);
  parser->add_option("--host", gateway.host, "As gateway.host");
  parser->add_option("--port", gateway.port, "As gateway.port")->check(between(0, 65535));
  parser->add_option("--public-host", gateway.public_host, "As gateway.public_host");
  parser->add_option("--certificate", gateway.certificate, "As gateway.certificate");
  parser->add_option("--private-key", gateway.private_key, "As gateway.private_key");
  parser->add_option("--max-connections", gateway.max_connections, "As gateway.max_connections")
      ->check(between(1, 1e6));
  parser->add_option("--key-file", arguments->key_file,
                     "Holds the API key, or gets a new one. By default a new key is printed");
  parser->add_option("--max-context-tokens", config.agent.max_context_tokens, "As agent.max_context_tokens")
      ->check(between(2, 1e9));
  parser->add_option("--tool-format", config.tools.format, "As tools.format")
      ->check(CLI::IsMember({"auto", "hermes", "llama", "mistral", "qwen_xml"}));
  add_sampler_options(*parser, config);
}

void add_generate(CLI::App& app, Action& action) {
  const auto [parser, arguments] = add_command<GenerateArguments>(
      app, action, {"generate", "Samples completions", "--model runs/run/final --chat --prompt 'What is 12 * 7?'"},
      generate);
  RunConfig& config = arguments->config;
  config.source = "generate";
  config.algorithm.group_size = 1;
  add_model_options(*parser, *arguments);
  add_temperature(*parser, *arguments, 0);
  // This is not a vector option, since CLI11 would split a value in brackets at its commas.
  const auto add_texts = [&](const char* name, std::vector<std::string>& texts, const char* help) {
    const auto add = [&texts, name](const std::string& text) {
      if (text.empty()) throw CLI::ValidationError(name, "is empty");
      texts.push_back(text);
    };
    parser->add_option_function<std::string>(name, add, help)->trigger_on_parse();
  };
  add_texts("--prompt", arguments->prompts, "A prompt; may be repeated");
  parser->add_option("--data", arguments->data, "A Parquet, JSON or CSV file with a \"prompt\" per row");
  parser->add_flag("--chat", arguments->chat, "Puts each text prompt into the chat template, as the user's message");
  parser->add_option("--samples", config.algorithm.group_size, "Completions per prompt")->check(between(1, 65536));
  parser->add_option("--max-new-tokens", config.rollout.max_new_tokens, "The longest completion")
      ->check(between(1, 1e9));
  parser->add_option("--top-k", config.rollout.top_k, "Keeps this many likeliest tokens; 0 keeps all")
      ->check(between(0, 1e9));
  parser->add_option("--top-p", config.rollout.top_p, "Keeps the likeliest tokens with this much probability")
      ->check(between(1e-9, 1));
  parser
      ->add_option("--min-p", config.rollout.min_p,
                   "Keeps the tokens with this share of the likeliest one's probability")
      ->check(between(0, 1));
  add_texts("--stop", config.rollout.stop, "Ends a completion at this string; may be repeated");
  parser->add_flag("--ignore-eos", config.rollout.ignore_eos, "Goes on past the model's end tokens");
  add_sampler_options(*parser, config);
  parser->add_flag("--json", arguments->json, "Prints JSON lines, with ids and log-probs");
}

void add_logprobs(CLI::App& app, Action& action) {
  const auto [scorer, scoring] = add_command<ModelArguments>(
      app, action,
      {"logprobs", "Prints the log-probs of given completions", "--model runs/run/final --data pairs.jsonl"}, logprobs);
  add_model_options(*scorer, *scoring);
  add_temperature(*scorer, *scoring, lowest_temperature);
  scorer->add_option("--data", scoring->data, R"(A JSON Lines file with a "prompt" and a "completion" per row)")
      ->required();
}

void add_export(CLI::App& app, Action& action) {
  const auto [exporter, exporting] = add_command<ExportArguments>(
      app, action, {"export", "Writes a checkpoint as a Hugging Face folder", "runs/run --best --out my-model"},
      export_model);
  exporter->add_option("RUN_DIR", exporting->run_folder, "The run folder")->required();
  exporter->add_option("--out", exporting->out, "A new or empty folder")->required();
  exporter->add_option("--step", exporting->step, "The checkpoint's step; by default the newest");
  exporter->add_flag("--best", exporting->best, "Takes the checkpoint that did best on the held-out prompts")
      ->excludes("--step");
  exporter->add_flag("--adapter", exporting->adapter,
                     "Writes only the LoRA adapter, as PEFT loads it, and merges nothing");
}

void add_import(CLI::App& app, Action& action) {
  const auto [parser, arguments] = add_command<ImportArguments>(
      app, action,
      {"import", "Makes a run file of a job for verl or TRL, and says what has become of each setting",
       "run_grpo.sh trainer.nnodes=1 --out run.json"},
      import_job);
  parser
      ->add_option("JOB", arguments->job,
                   "A script, which is not run, or a YAML or JSON config; then any overrides, as name=value")
      ->required();
  parser->add_option("--trainer", arguments->trainer, "Whose config it is; by default its settings tell")
      ->check(CLI::IsMember({"verl", "grpo", "rloo", "sft", "distillation"}));
  parser->add_option("--out", arguments->out, "A new file for the run file; by default it goes to stdout");
}

void add_report(CLI::App& app, Action& action) {
  const auto [parser, arguments] = add_command<ReportArguments>(
      app, action,
      {"report", "Writes a page on one run, or on several side by side", "runs/grpo runs/dapo --out compared.html"},
      report);
  parser->add_option("RUN_DIR", arguments->run_folders, "Run folders, whose runs may still go on")->required();
  parser->add_option("--out", arguments->out, "By default report.html: in the run folder, or for several runs here");
}

void add_eval(CLI::App& app, Action& action) {
  const auto [parser, arguments] = add_run_command<EvalArguments>(
      app, action, {"eval", "Prints the reward and pass@k on the held-out prompts", "run.json --model runs/run/final"},
      eval);
  parser->add_option("--model", arguments->model, "A Hugging Face folder or a name on the hub, in place of model.path");
  parser->add_option("--out", arguments->out,
                     "Writes every sample or episode to this file, as rollouts.jsonl has them");
}

/// Adds the commands that are about Troupe itself.
void add_helpers(CLI::App& app, Action& action) {
  const auto [examiner, examining] = add_command<DoctorArguments>(
      app, action, {"doctor", "Prints versions, devices, UCX's transports and the GPU kernels' checks", "--recheck"},
      doctor);
  examiner->add_flag("--recheck", examining->recheck, "Checks the kernels again, whatever is cached");

  const auto print = [](const std::string& text) { return std::fputs(text.c_str(), stdout) < 0 ? 1 : 0; };
  add_command<std::monostate>(app, action,
                              {"schema", "Prints the JSON Schema of run files, for an editor", "> run.schema.json"},
                              [=](std::monostate) { return print(run_file_schema()); });
  const auto [completer, shell] = add_command<std::string>(
      app, action,
      {"completion", "Prints a script that completes commands, options and keys", "bash >> ~/.bash_completion"},
      [&app, print](const std::string& name) { return print(completion_script(app, name)); });
  completer->add_option("SHELL", *shell, "The shell")->required()->check(CLI::IsMember({"bash", "zsh", "fish"}));
}

int run(int argc, char** argv, const Processes& processes) {
  CLI::App app("Asynchronous reinforcement learning for language models.", "troupe");
  app.require_subcommand(1)->set_version_flag("--version", TROUPE_VERSION);
  app.option_defaults()->always_capture_default();
  Action action;
  add_run_command(app, action,
                  {"train", "Trains in this process; run again, it resumes", "run.json --set trainer.steps=200"},
                  train);
  add_run_command(app, action,
                  {"launch", "Trains with a process per worker, here or on cluster.hosts",
                   "run.json --set trainer.ranks=2 --set rollout.workers=3"},
                  [&](const RunArguments& arguments) { return launch(arguments, processes); });
  add_worker(app, action);
  add_check(app, action);
  add_run_command(app, action, {"fetch", "Downloads all that a run needs", "run.json"}, fetch);
  for (const auto add :
       {add_import, add_eval, add_serve, add_generate, add_logprobs, add_export, add_report, add_helpers})
    add(app, action);

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    if (app.get_subcommands().empty()) throw InputError("expected a command.\n\n{}", app.help());
    throw InputError("{}. See troupe {} --help", error.what(), app.get_subcommands().front()->get_name());
  }
  const int status = action();
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw Error("cannot write to stdout");
  return status;
}

}  // namespace
}  // namespace troupe::cli

int main(int argc, char** argv) {
  const troupe::Processes processes(argc, argv);
  troupe::exit_with([&] { return troupe::cli::run(argc, argv, processes); });
}
