#include <algorithm>
#include <charconv>

#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/run/checkpoint.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/models/model_folder.hpp>

namespace troupe {
namespace {

constexpr std::string_view step_prefix = "step_";
// An exported model's copy of state.json, which is written last.
constexpr std::string_view origin_name = "troupe_state.json";

// What is being written or removed has this in place of its name.
constexpr std::string_view partial_suffix = ".troupe-partial";

fs::path partial_name(const fs::path& path) {
  return path.parent_path() / fmt::format(".{}{}", path.filename().string(), partial_suffix);
}

/// Takes the name away first, so that a kill cannot leave half a folder under it.
void remove_whole(const fs::path& folder) {
  fs::rename(folder, partial_name(folder));
  fs::remove_all(partial_name(folder));
}

/// Lets `fill` write a folder under another name, which then becomes `target`.
void write_folder(const fs::path& target, const std::function<void(const fs::path&)>& fill) {
  const fs::path partial = partial_name(target);
  fs::remove_all(partial);
  try {
    fs::create_directories(partial);
    fill(partial);
  } catch (...) {
    // On a full disk this gives the room back.
    std::error_code ignored;
    fs::remove_all(partial, ignored);
    throw;
  }
  rename_durably(partial, target);
}

}  // namespace

CheckpointState Checkpoint::read_state() const {
  const fs::path path = folder / "state.json";
  const Json file = read_json_object(path);
  if (const Json version = file.value("format_version", Json()); version != checkpoint_format_version) {
    throw InputError("{} has format version {}, and this Troupe reads {}. Upgrade Troupe", path.string(),
                     to_text(version), checkpoint_format_version);
  }
  const auto damaged = [&](const char* key) { return InputError("{}: \"{}\" is damaged", path.string(), key); };
  for (const char* key : {"step", "prompts", "updates", "data_checksum"}) {
    if (!file.value(key, Json()).is_number_unsigned()) throw damaged(key);
  }
  if (file["step"] != step) throw damaged("step");
  if (!file.value("elapsed_seconds", Json()).is_number()) throw damaged("elapsed_seconds");
  return {{step, file["prompts"]}, file["updates"], file["elapsed_seconds"], file["data_checksum"]};
}

TensorSources Checkpoint::open_moments(const ModelSpec& spec, const std::vector<std::string>& prefixes) const {
  const fs::path path = folder / "optimizer.safetensors";
  const auto stored = open_safetensors(path);
  TensorSources moments;
  for (const std::string& prefix : prefixes) {
    for (const WeightSpec& weight : spec.weights) {
      const auto found = stored.find(prefix + weight.name);
      if (found == stored.end() || found->second.shape != weight.shape || found->second.dtype != "F32") {
        throw InputError("{} lacks {}{}. Resume with the optimizer that wrote it", path.string(), prefix, weight.name);
      }
      moments.push_back(found->second);
    }
  }
  return moments;
}

void Checkpoint::export_to(const fs::path& out) const {
  const std::string origin = read_file(folder / "state.json");
  const auto copy_into = [&](const fs::path& target) {
    for (const auto& entry : fs::directory_iterator(model_folder())) {
      const fs::path copy = target / entry.path().filename(), partial = partial_name(copy);
      fs::copy_file(entry, partial, fs::copy_options::overwrite_existing);
      File(partial, File::Mode::read).sync();
      rename_durably(partial, copy);
    }
    write_file(target / origin_name, origin);
  };
  if (!fs::exists(out)) return write_folder(out, copy_into);
  const bool current = fs::exists(out / origin_name) && read_file(out / origin_name) == origin;
  if (!current || !fs::exists(out / "model.safetensors")) copy_into(out);
}

std::vector<Checkpoint> list_checkpoints(const fs::path& run_folder) {
  std::vector<Checkpoint> checkpoints;
  if (!fs::is_directory(run_folder / "checkpoints")) return checkpoints;
  for (const auto& entry : fs::directory_iterator(run_folder / "checkpoints")) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(step_prefix)) continue;
    std::int64_t step = 0;
    std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), step);
    if (name == fmt::format("{}{}", step_prefix, step)) checkpoints.push_back({entry.path(), step});
  }
  std::ranges::sort(checkpoints, {}, &Checkpoint::step);
  return checkpoints;
}

Checkpoint write_checkpoint(const RunConfig& config, const CheckpointState& state, const fs::path& original,
                            const CheckpointTensors& tensors) {
  const fs::path run_folder = config.run.dir;
  const std::int64_t step = state.position.step;
  Checkpoint checkpoint{run_folder / "checkpoints" / fmt::format("{}{}", step_prefix, step), step};
  if (fs::exists(checkpoint.folder)) return checkpoint;
  write_folder(checkpoint.folder, [&](const fs::path& partial) {
    write_model(Checkpoint{partial}.model_folder(), original, tensors.weights);
    write_safetensors(partial / "optimizer.safetensors", tensors.moments);
    write_json(Checkpoint{partial}.settings_file(), to_run_file(config));
    write_json(partial / "state.json", {{"format_version", checkpoint_format_version},
                                        {"step", step},
                                        {"prompts", state.position.prompts},
                                        {"updates", state.updates},
                                        {"elapsed_seconds", state.elapsed_seconds},
                                        {"data_checksum", state.data_checksum}});
  });
  const std::vector<Checkpoint> all = list_checkpoints(run_folder);
  for (std::int64_t i = 0; i < std::ssize(all) - config.checkpoint.keep; ++i) remove_whole(all[i].folder);
  return checkpoint;
}

void remove_partial_checkpoints(const fs::path& run_folder) {
  if (!fs::is_directory(run_folder / "checkpoints")) return;
  const std::vector<fs::path> entries(fs::directory_iterator(run_folder / "checkpoints"), {});
  for (const fs::path& entry : entries) {
    if (entry.extension() == partial_suffix) fs::remove_all(entry);
  }
}

}  // namespace troupe
