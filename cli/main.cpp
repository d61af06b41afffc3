#include <cstdio>
#include <cstdlib>
#include <functional>

#include <CLI/CLI.hpp>

#include "commands.hpp"
#include <troupe/io/error.hpp>
#include <troupe/io/net/ucx.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe::cli {
namespace {

constexpr int failed = 1, bad_input = 2;

using Action = std::function<int()>;

/// A subcommand that, once parsed, leaves `command` with its arguments in `action`.
template <class Arguments>
std::pair<CLI::App*, Arguments*> add_command(CLI::App& app, Action& action, const char* name, const char* help,
                                             int (*command)(const Arguments&)) {
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* parser = app.add_subcommand(name, help);
  parser->callback([&action, command, arguments] { action = [=] { return command(*arguments); }; });
  return {parser, arguments.get()};
}

template <class Arguments>
std::pair<CLI::App*, Arguments*> add_run_command(CLI::App& app, Action& action, const char* name, const char* help,
                                                 int (*command)(const Arguments&)) {
  const auto [parser, arguments] = add_command(app, action, name, help, command);
  parser->add_option("RUN.json", arguments->file, "The run file")->required();
  parser->add_option("--set", arguments->overrides, "Sets a key; the value is JSON, or else a string")
      ->type_name("KEY.PATH=VALUE")
      ->allow_extra_args(false);
  if (parser->get_name() != "fetch" && parser->get_name() != "eval")
    parser->add_flag("--allow-changes", arguments->allow_changes, "Resumes although the settings differ");
  return {parser, arguments};
}

void add_worker(CLI::App& app, Action& action) {
  const auto [parser, arguments] =
      add_run_command(app, action, "worker",
                      "One process of a job under srun or mpirun; by itself, joins a running job as a sampler", worker);
  CLI::Option* invitation =
      parser->add_option("--invitation", arguments->invitation,
                         "A copy of the job's invitation.json, or - for stdin. The run file is then not read");
  // The launcher's, and hidden.
  Place& place = arguments->place;
  parser->add_option("--role", place.role)->check(CLI::IsMember({"trainer", "rollout"}))->needs(invitation)->group("");
  parser->add_option("--rank", place.rank)->needs(invitation)->group("");
  const auto set_slot = [&place](const std::pair<std::size_t, std::size_t>& slot) {
    if (slot.second > 0 && slot.first >= slot.second) throw CLI::ValidationError("--slot", "is past the last");
    std::tie(place.slot, place.slots) = slot;
  };
  parser->add_option_function<std::pair<std::size_t, std::size_t>>("--slot", set_slot)->group("");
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
  const auto [parser, arguments] =
      add_run_command(app, action, "check", "Checks a run without training, and prints its plan and memory", check);
  parser->add_option("--host-gib", arguments->hardware.host_gib, "The memory of each host; by default this one's")
      ->check(between(1e-3, 1e6));
  parser
      ->add_option("--device-gib", arguments->hardware.device_gib, "Plans for accelerators with this much memory each")
      ->check(between(1e-3, 1e6));
}

void add_model_options(CLI::App& parser, ModelArguments& arguments, double min_temperature) {
  parser.add_option("--model", arguments.model, "A Hugging Face folder, or a name on the hub")->required();
  parser.add_option("--temperature", arguments.temperature, "Divides the logits")->check(between(min_temperature, 100));
  parser.add_option("--device", arguments.config.model.device, "As model.device")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  parser.add_option("--dtype", arguments.config.model.dtype, "As model.dtype")
      ->check(CLI::IsMember({"auto", "float32", "bfloat16"}));
  parser.add_option("--template-arguments", arguments.config.model.template_arguments.text,
                    "As model.template_arguments, in JSON");
}

void add_generate(CLI::App& app, Action& action) {
  const auto [parser, arguments] = add_command(app, action, "generate", "Samples completions", generate);
  RunConfig& config = arguments->config;
  config.source = "generate";
  config.algorithm.group_size = 1;
  add_model_options(*parser, *arguments, 0);
  // Not a vector option: CLI11 would split a value in brackets at its commas.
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
  add_texts("--stop", config.rollout.stop, "Ends a completion at this string; may be repeated");
  parser->add_flag("--ignore-eos", config.rollout.ignore_eos, "Goes on past the model's end tokens");
  parser->add_option("--kv-cache-mib", config.rollout.kv_cache_mib, "The budget for keys and values")
      ->check(between(1e-3, 1e7));
  parser->add_option("--quantization", config.rollout.quantization, "As rollout.quantization")
      ->check(CLI::IsMember({"none", "int8"}));
  parser->add_option("--seed", config.run.seed, "Decides the samples");
  parser->add_flag("--json", arguments->json, "Prints JSON lines, with ids and log-probs");
}

int run(int argc, char** argv) {
  CLI::App app("Asynchronous reinforcement learning for language models.", "troupe");
  app.require_subcommand(1)->set_version_flag("--version", TROUPE_VERSION);
  app.option_defaults()->always_capture_default();
  Action action;
  add_run_command(app, action, "train", "Trains in this process; run again, it resumes", train);
  add_run_command(app, action, "launch", "Trains with a process per trainer and sampler, here or on cluster.hosts",
                  launch);
  add_worker(app, action);
  add_check(app, action);
  add_run_command(app, action, "fetch", "Downloads all that a run needs", fetch);
  const auto [evaluator, evaluating] =
      add_run_command(app, action, "eval", "Prints the reward and pass@k on the held-out prompts", eval);
  evaluator->add_option("--model", evaluating->model,
                        "A Hugging Face folder or a name on the hub, in place of model.path");
  add_generate(app, action);

  const auto [scorer, scoring] =
      add_command(app, action, "logprobs", "Prints the log-probs of given completions", logprobs);
  add_model_options(*scorer, *scoring, lowest_temperature);
  scorer->add_option("--data", scoring->data, R"(A JSON Lines file with a "prompt" and a "completion" per row)")
      ->required();

  const auto [exporter, exporting] =
      add_command(app, action, "export", "Writes a checkpoint as a Hugging Face folder", export_model);
  exporter->add_option("RUN_DIR", exporting->run_folder, "The run folder")->required();
  exporter->add_option("--out", exporting->out, "A new or empty folder")->required();
  exporter->add_option("--step", exporting->step, "The checkpoint's step; by default the newest");
  exporter->add_flag("--best", exporting->best, "Takes the checkpoint with the highest held-out reward")
      ->excludes("--step");
  exporter->add_flag("--adapter", exporting->adapter,
                     "Writes only the LoRA adapter, as PEFT loads it, and merges nothing");

  const auto [examiner, examining] = add_command(
      app, action, "doctor", "Prints versions, devices, UCX's transports and the GPU kernels' checks", doctor);
  examiner->add_flag("--recheck", examining->recheck, "Checks the kernels again, whatever is cached");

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
  using namespace troupe;
  ucx::release_hangup_signal();
  int status = cli::failed;
  try {
    status = cli::run(argc, argv);
  } catch (const std::exception& error) {
    if (dynamic_cast<const InputError*>(&error) != nullptr) status = cli::bad_input;
    Terminal().line(fmt::format("troupe: {}", error.what()));
  }
  std::fflush(nullptr);
  // No static destructors: a role that is stuck may still be using what they would destroy.
  std::_Exit(status);
}
