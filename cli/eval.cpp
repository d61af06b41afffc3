#include <cstdlib>

#include "commands.hpp"
#include <troupe/actors/job.hpp>
#include <troupe/engine/checkpoint/held_out.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/net/hub.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe::cli {
namespace {

/// Takes the place of the run folder, which an evaluation leaves alone.
class ScratchFolder {
 public:
  ScratchFolder() : path_(fs::temp_directory_path() / "troupe-eval-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) throw Error("cannot make {}. Set TMPDIR to another folder", path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    if (!is_kept_) fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }
  void keep() { is_kept_ = true; }

 private:
  std::string path_;
  bool is_kept_ = false;
};

void copy_samples(ScratchFolder& scratch, const fs::path& out) {
  const fs::path samples = fs::path(scratch.path()) / "rollouts.jsonl";
  std::error_code failure;
  fs::create_directories(out.parent_path(), failure);
  if (!failure) fs::copy_file(samples, out, failure);
  if (!failure) return;
  scratch.keep();
  throw Error("--out: cannot write {}: {}. The samples are in {}", out.string(), failure.message(), samples.string());
}

}  // namespace

int eval(const EvalArguments& arguments) {
  std::vector<std::string> overrides = arguments.overrides;
  if (!arguments.model.empty()) {
    overrides.insert(overrides.end(),
                     {"model.path=" + to_text(arguments.model), "model.random_weights=false", "model.revision=null"});
  }
  RunConfig config = read_run_file(arguments.file, overrides);
  if (config.data.validation.empty() && config.data.task.empty()) {
    throw InputError("{}: there are no held-out prompts. Set data.validation", config.source);
  }
  if (const fs::path trained = fs::path(config.run.dir) / "final"; arguments.model.empty() && fs::exists(trained)) {
    Terminal().line("this scores model.path. For the trained model, add --model " + trained.string());
  }
  const fs::path out = fs::absolute(arguments.out.empty() ? "." : arguments.out);
  if (!arguments.out.empty()) {
    if (!out.has_filename()) throw InputError("--out: {} names a folder. Give the name of a file", out.string());
    if (fs::exists(out)) throw InputError("--out: {} exists already. Remove it, or give another name", out.string());
    check_writable(out.parent_path(), "--out");
  }
  ScratchFolder scratch;
  const RunConfig defaults;
  config.run.dir = scratch.path();
  config.run.max_minutes = 0;
  config.lora = defaults.lora;
  config.cluster = defaults.cluster;
  // Under sft and distill the figure is a loss, or a divergence from the teacher.
  const std::string name = config.algorithm.name;
  config.algorithm = defaults.algorithm;
  if (name == "sft" || name == "distill") config.algorithm.name = name;
  config.critic = defaults.critic;
  config.trainer = defaults.trainer;
  config.trainer.steps = 0;
  const RunResult result = run_job(config, {.show_progress = true, .stop_on_signals = true, .evaluates = true});
  if (result.signal != 0) return 128 + result.signal;

  Json figures{{"model", config.model.path}};
  figures.update(read_validations(scratch.path()).at(0));
  for (const char* key : {"step", "checksum", "examples", "format_version"}) figures.erase(key);
  // The figures come first, so that a failure to write the samples does not lose them.
  print_json(figures);
  if (!arguments.out.empty()) copy_samples(scratch, out);
  return 0;
}

}  // namespace troupe::cli
