#include <algorithm>

#include <troupe/engine/checkpoint/shared_base.hpp>

namespace troupe {
namespace {

fs::path base_name() { return Checkpoint().base_folder(); }

/// Returns the checksums of the files in base/. A list that is damaged has none, which must not keep a run from saving.
Checksums sealed_base(const Checkpoint& checkpoint) try {
  Checksums files = read_seal(checkpoint.folder);
  std::erase_if(files, [](const auto& file) { return *fs::path(file.first).begin() != base_name(); });
  return files;
} catch (const InputError&) {
  return {};
}

/// Returns the file's checksum, or an empty string if it cannot be read.
std::string checksum_if_there(const fs::path& file) try { return hex_checksum(file); } catch (const InputError&) {
  return "";
}

}  // namespace

std::optional<Checksums::value_type> share_base(const fs::path& run_folder, const Checkpoint& draft) {
  const std::string name = base_name() / weights_name;
  const std::vector<Checkpoint> earlier = list_checkpoints(run_folder);
  if (earlier.empty()) return std::nullopt;
  // The file is linked before it is checked, since the folder may be moved at any moment.
  try {
    link_or_copy(earlier.back().folder / name, draft.folder / name);
  } catch (const fs::filesystem_error&) {
    return std::nullopt;
  }
  const Checksums sealed = sealed_base(earlier.back());
  if (const auto entry = sealed.find(name);
      entry != sealed.end() && checksum_if_there(draft.folder / name) == entry->second) {
    return *entry;
  }
  fs::remove(draft.folder / name);
  return std::nullopt;
}

void mend_bases(const fs::path& run_folder, const fs::path& sound) {
  Checksums offered;
  for (const Checkpoint& checkpoint : list_checkpoints(run_folder)) {
    for (const auto& [name, wanted] : sealed_base(checkpoint)) {
      const fs::path from = sound / fs::path(name).lexically_relative(base_name()), to = checkpoint.folder / name;
      if (std::error_code absent; fs::equivalent(from, to, absent) || checksum_if_there(to) == wanted) continue;
      if (!offered.contains(name)) offered[name] = checksum_if_there(from);
      if (offered[name] != wanted) continue;
      fs::create_directories(to.parent_path());
      fs::remove(to);
      link_or_copy(from, to);
    }
  }
}

bool has_damaged_base(const fs::path& run_folder) {
  const std::vector<Checkpoint> all = list_checkpoints(run_folder);
  return !all.empty() && std::ranges::any_of(sealed_base(all.back()), [&](const auto& file) {
    return checksum_if_there(all.back().folder / file.first) != file.second;
  });
}

void write_base_settings(const fs::path& folder, const ModelSettings& settings, std::string_view dtype) {
  write_model_settings(folder, settings, dtype == "F32" ? "float32" : dtype == "F16" ? "float16" : "bfloat16");
}

}  // namespace troupe
