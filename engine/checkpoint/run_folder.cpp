#include <algorithm>
#include <fstream>
#include <thread>

#include <fmt/ranges.h>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/engine/checkpoint/run_folder.hpp>
#include <troupe/engine/checkpoint/start.hpp>
#include <troupe/engine/config/keys.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/clock.hpp>
#include <troupe/io/partial_folder.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr const char* lock_name = ".lock";
constexpr std::size_t events_tail_bytes = 1 << 16;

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

/// The settings of the user's code, and the errors that it raises, may hold a key.
void hide_from_others(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const char* name : {"events.jsonl", "rollouts.jsonl", "validation.jsonl"}) {
    files.push_back(File(folder / name, File::Mode::append).path());
  }
  for (const Checkpoint& checkpoint : list_checkpoints(folder)) files.push_back(checkpoint.settings_file());
  // Some file systems have no modes.
  std::error_code ignored;
  for (const fs::path& file : files) {
    fs::permissions(file, fs::perms::group_all | fs::perms::others_all, fs::perm_options::remove, ignored);
  }
}

/// It asks only the cache, so a model that is gone from there is no change unless model.revision is another.
void add_commit_change(const Checkpoint& checkpoint, const RunConfig& config, std::vector<std::string>& changes) {
  const std::string was = checkpoint.read_model_commit(), is = commit_of(config.model);
  if (!was.empty() && !is.empty()) {
    if (is != was)
      changes.push_back(fmt::format("model.path: commit {} -> {}. Set model.revision to the first", was, is));
  } else if (read_run_file(checkpoint.settings_file()).model.revision != config.model.revision) {
    changes.emplace_back("model.revision has changed");
  }
}

/// A resume does not read the model, so files that are gone are no change.
void add_model_changes(const Checksums& before, const RunConfig& config, std::vector<std::string>& changes) {
  if (before.empty()) return;
  for (const auto& [name, checksum] : checksums_of_model(config.model.path)) {
    if (!before.contains(name) || before.at(name) != checksum)
      changes.push_back(fmt::format("model.path: {} has changed", name));
  }
}

}  // namespace

File lock_run_folder(const fs::path& folder) {
  File lock(folder / lock_name, File::Mode::append);
  // A job that was killed just now has it until the system has freed its memory.
  for (const double deadline = steady_seconds() + 3; !lock.try_lock();) {
    if (steady_seconds() > deadline)
      throw InputError("another run is using {}. Wait for it, or set run.dir", folder.string());
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return lock;
}

void keep_stored_objective(RunConfig& config) {
  std::error_code absent;
  const fs::path folder = config.run.dir;
  const bool has_steps = fs::file_size(folder / "metrics.jsonl", absent) > 0 && !absent;
  if (!leaves_correction_open(config.algorithm) || (!has_steps && !fs::exists(checkpoints_folder(folder), absent)))
    return;
  try {
    config.algorithm.decoupled = read_run_file(folder / "config.json").algorithm.decoupled;
  } catch (const InputError&) {
    // find_resume() says what is wrong with that folder.
    return;
  }
}

Resume find_resume(const RunConfig& config, std::uint64_t data_checksum, const Checksums& code, bool allow_changes) {
  const fs::path folder = config.run.dir, stored = folder / "config.json";
  check_writable(folder, config.source + ": run.dir");
  if (!fs::exists(folder)) return {};
  const auto foreign = [&] {
    return InputError("{}: run.dir {} holds something other than a run. Set it to a new or empty folder", config.source,
                      folder.string());
  };

  if (fs::exists(folder / lock_name)) lock_run_folder(folder);
  if (!fs::exists(stored)) {
    // Other files may stay, such as a scheduler's log, but none that a run would write over.
    for (const char* name : {"final", "checkpoints", "metrics.jsonl", "rollouts.jsonl", "dropped.jsonl",
                             "validation.jsonl", "events.jsonl", "trace.json", "report.html"}) {
      if (fs::exists(folder / name)) throw foreign();
    }
    return {};
  }
  const Json version = read_json_object(stored).value("format_version", Json());
  if (version.is_null()) throw foreign();
  if (version != config_format_version) throw InputError("{}", unknown_version(stored, version, config_format_version));
  // Every command writes to this log, so its end has the newest version that has been in the folder.
  if (const fs::path events = folder / "events.jsonl"; fs::is_regular_file(events)) {
    const std::size_t size = fs::file_size(events);
    read_log(events, [](const Json&) {}, size - std::min(size, events_tail_bytes));
  }

  Resume resume = newest_sound_checkpoint(folder);
  if (!resume.checkpoint && fs::exists(folder / "final")) {
    throw InputError("{} holds a trained model but no checkpoint to go on from. Set run.dir, or move final/ away",
                     folder.string());
  }
  std::vector<std::string> changes;
  if (const auto& checkpoint = resume.checkpoint) {
    changes = breaking_changes(read_run_file(checkpoint->settings_file()), config);
    const Checksums stored_code = checkpoint->read_code_checksums();
    const auto roles_of = [](const Checksums& all) {
      return all.contains(own_roles_entry) ? all.at(own_roles_entry) : "none";
    };
    if (roles_of(stored_code) != roles_of(code)) {
      // They decide what counts of a row, so the data's checksums may differ for that alone.
      changes.push_back(fmt::format("{}: {} -> {}", own_roles_entry, printable(roles_of(stored_code)), roles_of(code)));
    } else if (checkpoint->read_state().data_checksum != data_checksum) {
      changes.emplace_back("data.train: the rows differ");
    }
    for (const auto& [name, checksum] : stored_code) {
      if (name != own_roles_entry && code.contains(name) && code.at(name) != checksum)
        changes.push_back(name + " has changed");
    }
    add_commit_change(*checkpoint, config, changes);
    if (changes.empty() && !allow_changes) add_model_changes(checkpoint->read_model_checksums(), config, changes);
  } else if (const fs::path metrics = folder / "metrics.jsonl"; fs::exists(metrics) && !fs::is_empty(metrics)) {
    changes = breaking_changes(read_run_file(stored), config);
  }
  if (!changes.empty() && !allow_changes) {
    throw InputError(
        "{} holds a run with other settings:\n  {}\nSet run.dir to start anew, or pass --allow-changes to go on",
        folder.string(), fmt::join(changes, "\n  "));
  }
  return resume;
}

File claim_run_folder(const RunConfig& config, const Resume& resume) {
  const fs::path folder = config.run.dir;
  fs::create_directories(folder);
  File lock = lock_run_folder(folder);
  std::int64_t newest = resume.checkpoint ? resume.checkpoint->step : -1;
  if (!resume.damaged.empty()) newest = resume.damaged.front().checkpoint.step;
  const std::vector<Checkpoint> checkpoints = list_checkpoints(folder);
  if (!checkpoints.empty() && checkpoints.back().step != newest) {
    throw InputError("another run has just written to {}. Start again to go on from there", folder.string());
  }
  write_run_file(folder / "config.json", config);
  if (runs_own_code(config)) hide_from_others(folder);
  cut_log(folder / "events.jsonl", std::numeric_limits<std::int64_t>::max());
  rewind_run_folder(folder, resume);
  return lock;
}

void rewind_run_folder(const fs::path& folder, const Resume& resume) {
  remove_partial_folders(checkpoints_folder(folder));
  for (const auto& [checkpoint, text] : resume.damaged) {
    fs::path aside = checkpoint.folder.parent_path() / fmt::format("damaged_step_{}", checkpoint.step);
    while (fs::exists(aside)) aside += "_again";
    rename_durably(checkpoint.folder, aside);
  }
  for (const char* name : {"metrics.jsonl", "rollouts.jsonl", "dropped.jsonl", "validation.jsonl"}) {
    cut_log(folder / name, resume.checkpoint ? resume.checkpoint->step : -1);
  }
}

}  // namespace troupe
