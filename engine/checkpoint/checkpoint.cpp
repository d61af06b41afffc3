#include <algorithm>
#include <charconv>

#include <troupe/engine/checkpoint/checkpoint.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/io/partial_folder.hpp>
#include <troupe/models/adapters.hpp>

namespace troupe {
namespace {

constexpr std::string_view step_prefix = "step_";

TensorSources open_trained(const fs::path& path, const ModelSpec& spec, const std::vector<std::string>& prefixes,
                           std::string_view mend, bool any_precision = false) {
  const auto stored = open_safetensors(path);
  TensorSources tensors;
  for (const TensorInfo& wanted : trained_tensors(spec, prefixes)) {
    const auto found = stored.find(wanted.name);
    if (found == stored.end() || found->second.shape != wanted.shape ||
        (any_precision ? element_bytes(found->second.dtype) == 0 : found->second.dtype != wanted.dtype)) {
      throw InputError("{} lacks {}. {}", path.string(), wanted.name, mend);
    }
    tensors.push_back(found->second);
  }
  return tensors;
}

}  // namespace

std::vector<TensorInfo> trained_tensors(const ModelSpec& spec, const std::vector<std::string>& prefixes,
                                        const std::string& dtype) {
  std::vector<TensorInfo> tensors;
  for (const std::string& prefix : prefixes) {
    for (const WeightSpec& weight : spec.weights) {
      if (spec.parameters[weight.parameter].frozen) continue;
      tensors.push_back({prefix + weight.name, dtype, weight.shape, weight.elements() * element_bytes(dtype)});
    }
  }
  return tensors;
}

fs::path Checkpoint::version_file(std::int64_t version) const {
  return folder / "versions" / fmt::format("{}.safetensors", version);
}

TensorSources Checkpoint::open_version(const ModelSpec& spec, std::int64_t version) const {
  return open_trained(version_file(version), spec, {""}, "Restore it from a copy", /*any_precision=*/true);
}

std::pair<Model, Checkpoint::Tensors> Checkpoint::open() const {
  const RunConfig config = read_run_file(settings_file());
  const bool adapted = config.lora.rank > 0;
  Model model = open_model(adapted ? base_folder() : model_folder());
  Tensors tensors;
  (adapted ? tensors.original : tensors.trained) = std::exchange(model.weights, {});
  if (adapted) {
    model.spec = as_trained(model.spec, config);
    tensors.trained = open_trained(adapter_folder() / adapter_name, model.spec, {""}, "Restore it from a copy");
  } else if (keeps_original(config)) {
    tensors.original = open_model(base_folder()).weights;
  }
  return {std::move(model), std::move(tensors)};
}

TensorSources Checkpoint::open_moments(const ModelSpec& spec, const std::vector<std::string>& prefixes) const {
  return open_trained(moments_file(), spec, prefixes, "Resume with the optimizer that wrote it");
}

std::vector<Checkpoint> list_checkpoints(const fs::path& run_folder) {
  std::vector<Checkpoint> checkpoints;
  if (!fs::is_directory(checkpoints_folder(run_folder))) return checkpoints;
  for (const auto& entry : fs::directory_iterator(checkpoints_folder(run_folder))) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(step_prefix)) continue;
    std::int64_t step = 0;
    std::from_chars(name.data() + step_prefix.size(), name.data() + name.size(), step);
    if (name == fmt::format("{}{}", step_prefix, step)) checkpoints.push_back({entry.path(), step});
  }
  std::ranges::sort(checkpoints, {}, &Checkpoint::step);
  return checkpoints;
}

Resume newest_sound_checkpoint(const fs::path& run_folder) {
  Resume resume;
  std::string named;
  for (std::vector<Checkpoint> left = list_checkpoints(run_folder); !left.empty(); left.pop_back()) {
    const std::string damage = find_damage(left.back().folder);
    if (damage.empty()) return {left.back(), std::move(resume.damaged)};
    resume.damaged.push_back({left.back(), fmt::format("{} is damaged: {}", left.back().folder.string(), damage)});
    named += resume.damaged.back().text + '\n';
  }
  if (named.empty()) return resume;
  const bool is_base = named.find("damaged: base/") != std::string::npos;
  throw InputError("{}No checkpoint is left. {}", named,
                   is_base ? "troupe train writes base/ anew, if model.path is the model that the run began with"
                           : "Restore one from a copy, or set run.dir to start anew");
}

Checkpoint checkpoint_of(const fs::path& run_folder, std::int64_t step) {
  return {checkpoints_folder(run_folder) / fmt::format("{}{}", step_prefix, step), step};
}

void prune_checkpoints(const fs::path& run_folder, std::int64_t keep, const std::vector<std::int64_t>& spared) {
  const std::vector<Checkpoint> all = list_checkpoints(run_folder);
  for (std::int64_t i = 0; i < std::ssize(all) - keep; ++i) {
    if (std::ranges::count(spared, all[i].step) == 0) remove_whole(all[i].folder);
  }
}

ModelSpec as_trained(const ModelSpec& spec, const RunConfig& config) {
  const auto& [rank, alpha, targets] = config.lora;
  return rank > 0 ? with_adapters(spec, {rank, alpha, targets}, config.source + ": lora.targets") : spec;
}

}  // namespace troupe
