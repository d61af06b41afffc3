#include <algorithm>

#include <troupe/engine/config/derived.hpp>
#include <troupe/io/host.hpp>

namespace troupe {

std::string safetensors_dtype(std::string_view dtype) {
  if (dtype == "bfloat16") return "BF16";
  return dtype == "float16" ? "F16" : "F32";
}

bool lists(const std::vector<std::string>& list, std::string_view entry) { return std::ranges::count(list, entry) > 0; }

fs::path offload_folder(const RunConfig& config) {
  if (!config.cluster.offload_dir.empty()) return config.cluster.offload_dir;
  // The default avoids /tmp, which is often memory itself.
  const std::string temporary = environment("TMPDIR");
  return temporary.empty() ? "/var/tmp" : temporary;
}

std::optional<fs::path> offload_folder(const RunConfig& config, const std::vector<std::string>& list,
                                       std::string_view entry) {
  return lists(list, entry) ? std::optional(offload_folder(config)) : std::nullopt;
}

bool is_validated(const RunConfig& config, std::int64_t version) {
  const std::int64_t every = config.validation.every_steps,
                     published = is_supervised_learning(config) ? 1 : config.sync.every_steps;
  if (version == 0) return config.validation.at_start;
  return every > 0 && version % published == 0 && version % every < published;
}

std::vector<std::string> moment_prefixes(const RunConfig::Trainer& settings) {
  if (settings.optimizer == "sgd") return {};
  return {"exp_avg/", "exp_avg_sq/"};
}

bool is_host_name(std::string_view host) {
  return !host.empty() && !host.starts_with('-') &&
         std::ranges::all_of(host, [](char c) { return c > ' ' && c != ',' && c != '['; });
}

}  // namespace troupe
