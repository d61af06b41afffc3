#include <algorithm>
#include <fstream>

#include <fmt/ranges.h>

#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/run/run_folder.hpp>

namespace troupe {
namespace {

constexpr const char* lock_name = ".lock";

File take_lock(const fs::path& folder) {
  File lock(folder / lock_name, File::Mode::append);
  if (!lock.try_lock()) throw InputError("another run is using {}. Wait for it, or set run.dir", folder.string());
  return lock;
}

/// Keeps the whole lines up to `last_step`. Steps only rise within a log, so the rest is its tail.
void cut_log(const fs::path& path, std::int64_t last_step) {
  if (!fs::exists(path)) return;
  std::ifstream log(path);
  std::uintmax_t kept = 0;
  for (std::string line; std::getline(log, line) && !log.eof(); kept += line.size() + 1) {
    const Json record = Json::parse(line, nullptr, false);
    if (record.is_object() && record.value("step", Json()) > last_step) break;
  }
  fs::resize_file(path, kept);
}

}  // namespace

std::optional<Checkpoint> find_resume(const RunConfig& config, std::uint64_t data_checksum, bool allow_changes) {
  const fs::path folder = config.run.dir, stored = folder / "config.json";
  check_writable(folder, config.source + ": run.dir");
  if (!fs::exists(folder)) return std::nullopt;
  const auto foreign = [&] {
    return InputError("{}: run.dir {} holds something other than a run. Set it to a new or empty folder", config.source,
                      folder.string());
  };

  if (fs::exists(folder / lock_name)) take_lock(folder);
  if (!fs::exists(stored)) {
    // Other files may stay, such as a scheduler's log, but none that a run would write over.
    for (const char* name :
         {"final", "checkpoints", "metrics.jsonl", "rollouts.jsonl", "validation.jsonl", "events.jsonl"}) {
      if (fs::exists(folder / name)) throw foreign();
    }
    return std::nullopt;
  }
  if (!read_json_object(stored).contains("format_version")) throw foreign();

  const std::vector<Checkpoint> checkpoints = list_checkpoints(folder);
  if (checkpoints.empty() && fs::exists(folder / "final")) {
    throw InputError("{} holds a trained model but no checkpoint to go on from. Set run.dir, or move final/ away",
                     folder.string());
  }
  std::vector<std::string> changes;
  if (!checkpoints.empty()) {
    checkpoints.back().reading([&] {
      changes = breaking_changes(read_run_file(checkpoints.back().settings_file()), config);
      if (checkpoints.back().read_state().data_checksum != data_checksum)
        changes.emplace_back("data.train: the rows differ");
    });
  } else if (const fs::path metrics = folder / "metrics.jsonl"; fs::exists(metrics) && !fs::is_empty(metrics)) {
    changes = breaking_changes(read_run_file(stored), config);
  }
  if (!changes.empty() && !allow_changes) {
    throw InputError(
        "{} holds a run with other settings:\n  {}\nSet run.dir to start anew, or pass --allow-changes to go on",
        folder.string(), fmt::join(changes, "\n  "));
  }
  if (checkpoints.empty()) return std::nullopt;
  return checkpoints.back();
}

File claim_run_folder(const RunConfig& config, const std::optional<Checkpoint>& resume) {
  const fs::path folder = config.run.dir;
  fs::create_directories(folder);
  File lock = take_lock(folder);
  const std::int64_t last_step = resume ? resume->step : -1;
  const std::vector<Checkpoint> checkpoints = list_checkpoints(folder);
  if (!checkpoints.empty() && checkpoints.back().step != last_step) {
    throw InputError("another run has just written to {}. Start again to go on from there", folder.string());
  }
  write_json(folder / "config.json", to_run_file(config));
  remove_partial_checkpoints(folder);
  for (const char* name : {"metrics.jsonl", "rollouts.jsonl", "validation.jsonl"}) cut_log(folder / name, last_step);
  cut_log(folder / "events.jsonl", std::numeric_limits<std::int64_t>::max());
  return lock;
}

}  // namespace troupe
