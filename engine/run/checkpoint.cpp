#include <algorithm>
#include <charconv>

#include <troupe/engine/config/run_file.hpp>
#include <troupe/engine/run/checkpoint.hpp>
#include <troupe/engine/train/optimizer.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/models/model_folder.hpp>
#include <troupe/models/weights.hpp>

namespace troupe {
namespace {

constexpr std::string_view step_prefix = "step_", weights_name = "model.safetensors";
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

void copy_weights(const fs::path& from, const fs::path& to, const std::string& dtype) {
  if (dtype == "F32") {
    fs::copy_file(from, to);
    return File(to, File::Mode::read).sync();
  }
  TensorSources weights;
  for (auto& [name, tensor] : open_safetensors(from)) weights.push_back(std::move(tensor));
  write_safetensors(to, cast(std::move(weights), dtype));
}

std::vector<TensorInfo> tensors_of(const ModelSpec& spec, const std::vector<std::string>& prefixes) {
  std::vector<TensorInfo> tensors;
  for (const std::string& prefix : prefixes) {
    for (const WeightSpec& weight : spec.weights) {
      tensors.push_back({prefix + weight.name, "F32", weight.shape, weight.elements() * sizeof(float)});
    }
  }
  return tensors;
}

}  // namespace

PartialFolder::PartialFolder(fs::path target) : target_(std::move(target)), path_(partial_name(target_)) {
  fs::remove_all(path_);
  fs::create_directories(path_);
}

PartialFolder::~PartialFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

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
  for (const TensorInfo& wanted : tensors_of(spec, prefixes)) {
    const auto found = stored.find(wanted.name);
    if (found == stored.end() || found->second.shape != wanted.shape || found->second.dtype != wanted.dtype) {
      throw InputError("{} lacks {}. Resume with the optimizer that wrote it", path.string(), wanted.name);
    }
    moments.push_back(found->second);
  }
  return moments;
}

void Checkpoint::export_to(const fs::path& out, const RunConfig* sampled_with) const {
  const std::string origin = read_file(folder / "state.json");
  const bool exists = fs::exists(out);
  if (fs::exists(out / origin_name) && read_file(out / origin_name) == origin && fs::exists(out / weights_name)) return;
  // Inside a folder that exists, which may be on a file system of its own.
  PartialFolder partial(exists ? out / "model" : out);
  write_model_settings(partial.path(), model_folder(), sampled_with ? sampled_with->rollout.dtype : "float32");
  copy_weights(model_folder() / weights_name, partial.path() / weights_name,
               sampled_with ? sampler_dtype(*sampled_with) : "F32");
  if (exists) {
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(partial.path()), {})) {
      rename_durably(file, out / file.filename());
    }
  }
  write_file((exists ? out : partial.path()) / origin_name, origin);
  if (!exists) partial.commit();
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

Checkpoint checkpoint_of(const fs::path& run_folder, std::int64_t step) {
  return {run_folder / "checkpoints" / fmt::format("{}{}", step_prefix, step), step};
}

CheckpointDraft::CheckpointDraft(const RunConfig& config, const CheckpointState& state, const ModelSpec& spec,
                                 const fs::path& original)
    : run_folder_(config.run.dir),
      keep_(config.checkpoint.keep),
      folder_(checkpoint_of(run_folder_, state.position.step).folder) {
  const Checkpoint partial{folder_.path()};
  write_model_settings(partial.model_folder(), original, "float32");
  write_json(partial.settings_file(), to_run_file(config));
  write_json(partial.folder / "state.json", {{"format_version", checkpoint_format_version},
                                             {"step", state.position.step},
                                             {"prompts", state.position.prompts},
                                             {"updates", state.updates},
                                             {"elapsed_seconds", state.elapsed_seconds},
                                             {"data_checksum", state.data_checksum}});
  files_.emplace_back(partial.model_folder() / weights_name, tensors_of(spec, {""}));
  files_.emplace_back(partial.folder / "optimizer.safetensors", tensors_of(spec, moment_prefixes(config.trainer)));
}

void CheckpointDraft::store(const TensorInfo& tensor, std::size_t offset, std::span<const std::byte> bytes) const {
  ensure(tensor.dtype == "F32", "a checkpoint has the trainer's precision");
  (files_.front().has(tensor.name) ? files_.front() : files_.back()).write(tensor.name, offset, bytes);
}

void CheckpointDraft::commit() {
  for (SafetensorsWriter& file : files_) file.sync();
  files_.clear();
  File(Checkpoint{folder_.path()}.model_folder(), File::Mode::read).sync();
  File(folder_.path(), File::Mode::read).sync();
  folder_.commit();
  const std::vector<Checkpoint> all = list_checkpoints(run_folder_);
  for (std::int64_t i = 0; i < std::ssize(all) - keep_; ++i) remove_whole(all[i].folder);
}

void remove_partial_checkpoints(const fs::path& run_folder) {
  if (!fs::is_directory(run_folder / "checkpoints")) return;
  const std::vector<fs::path> entries(fs::directory_iterator(run_folder / "checkpoints"), {});
  for (const fs::path& entry : entries) {
    if (entry.extension() == partial_suffix) fs::remove_all(entry);
  }
}

}  // namespace troupe
