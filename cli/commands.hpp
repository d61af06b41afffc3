#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <c10/core/Device.h>

#include <troupe/actors/topology.hpp>
#include <troupe/engine/memory/fit.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/models/model_folder.hpp>

/// Each command takes its parsed arguments, writes its results to stdout, and returns the exit status.
namespace troupe::cli {

/// Prints the text and a newline, without what could act on a terminal.
void print(std::string_view text);
/// Prints one line of JSON in ASCII, so that no model's text can act on a terminal.
void print_json(const Json& line);

struct RunArguments {
  std::string file;
  std::vector<std::string> overrides;
  bool allow_changes = false, json = false;
};

int train(const RunArguments& arguments);
int launch(const RunArguments& arguments, const Processes& processes);
int fetch(const RunArguments& arguments);

struct CheckArguments : RunArguments {
  Hardware hardware;
};

int check(const CheckArguments& arguments);

struct EvalArguments : RunArguments {
  std::string model, out;
};

int eval(const EvalArguments& arguments);

struct WorkerArguments : RunArguments {
  /// This is the path of a file, or "-" for stdin.
  std::string invitation;
};

int worker(const WorkerArguments& arguments);

/// Says how a job has ended.
int conclude(const RunConfig& config, const RunResult& result, bool as_json = false);

inline constexpr double lowest_temperature = 0.01;

struct ModelArguments {
  std::string model, data;
  double temperature = 1;
  /// The config holds the options that have a key in a run file.
  RunConfig config;
};

struct GenerateArguments : ModelArguments {
  std::vector<std::string> prompts;
  bool chat = false, json = false;
};

struct ServeArguments : ModelArguments {
  std::string key_file;
};

/// These two functions serve the commands that run a model without training it. device_for_inference() fills the config
/// in.
Model open_for_inference(const ModelArguments& arguments);
c10::Device device_for_inference(RunConfig& config);

int serve(const ServeArguments& arguments);
int generate(const GenerateArguments& arguments);
int logprobs(const ModelArguments& arguments);

struct ExportArguments {
  std::string run_folder, out;
  std::optional<std::int64_t> step;
  bool best = false, adapter = false;
};

int export_model(const ExportArguments& arguments);

struct ImportArguments {
  /// These are a file and overrides, or either alone.
  std::vector<std::string> job;
  std::string trainer, out;
};

int import_job(const ImportArguments& arguments);

struct ReportArguments {
  std::vector<std::string> run_folders;
  std::string out;
};

int report(const ReportArguments& arguments);

struct DoctorArguments {
  bool recheck = false;
};

int doctor(const DoctorArguments& arguments);

}  // namespace troupe::cli
