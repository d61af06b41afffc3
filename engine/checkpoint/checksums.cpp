#include <algorithm>
#include <cerrno>

#include <unistd.h>

#include <troupe/engine/checkpoint/checksums.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/text/model_files.hpp>

namespace troupe {
namespace {

class NoDamage : public InputError {
 public:
  using InputError::InputError;
};

bool is_there(const fs::path& file) {
  if (::access(file.c_str(), R_OK) == 0) return fs::is_regular_file(file);
  if (errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG || errno == EIO) return false;
  throw NoDamage("cannot read {}: {}. Mend that, and run the same command", file.string(), last_error());
}

bool stays_inside(const fs::path& name) {
  return name.is_relative() && std::ranges::none_of(name, [](const fs::path& part) { return part == ".."; });
}

}  // namespace

std::string hex_checksum(const fs::path& file) { return fmt::format("{:016x}", file_checksum(file)); }

void seal_folder(const fs::path& folder, const Checksums& known) {
  Checksums files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    const std::string name = entry.path().lexically_relative(folder);
    files[name] = known.contains(name) ? known.at(name) : hex_checksum(entry);
  }
  write_json(folder / checksums_name, {{"format_version", checkpoint_format_version}, {"xxh3", files}});
}

Checksums read_seal(const fs::path& folder) {
  const fs::path path = folder / checksums_name;
  const Json seal = read_json_object(path);
  const Json version = seal.value("format_version", Json()), listed = seal.value("xxh3", Json());
  if (version.is_number_unsigned() && version > checkpoint_format_version) {
    throw NoDamage("{}", unknown_version(path, version, checkpoint_format_version));
  }
  const auto damaged = [&] { return InputError("{} is not a list of checksums", path.string()); };
  if (version != checkpoint_format_version || !listed.is_object() || listed.empty()) throw damaged();
  Checksums files;
  for (const auto& [name, checksum] : listed.items()) {
    if (!checksum.is_string() || !stays_inside(name)) throw damaged();
    files[name] = checksum;
  }
  return files;
}

std::string find_damage(const fs::path& folder) {
  try {
    if (!is_there(folder / checksums_name)) return fmt::format("{} is missing", checksums_name);
    for (const auto& [name, checksum] : read_seal(folder)) {
      if (!is_there(folder / name)) return name + " is missing";
      if (hex_checksum(folder / name) != checksum) return name + " does not match its checksum";
    }
  } catch (const NoDamage&) {
    throw;
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

Checksums checksums_of_model(const fs::path& folder) try {
  Checksums files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool is_read = name.ends_with(".safetensors") || name == "model.safetensors.index.json" ||
                         name == "config.json" || name == "adapter_config.json";
    if (is_read && entry.is_regular_file()) files[name] = hex_checksum(entry);
  }
  for (const char* name : text_files) {
    if (fs::is_regular_file(folder / name)) files[name] = hex_checksum(folder / name);
  }
  return files;
} catch (const std::exception&) {
  return {};
}

}  // namespace troupe
