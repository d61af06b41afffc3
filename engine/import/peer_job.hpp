#pragma once

#include <string>
#include <vector>

#include <troupe/io/formats/json.hpp>

namespace troupe {

/// A job as verl or TRL would get it.
struct PeerJob {
  /// It is "verl", or TRL's command: "grpo", "rloo", "sft" or "distillation".
  std::string trainer;
  /// Each has its whole dotted name, so no value is an object.
  Json settings = Json::object();
  /// The job's relative paths start here.
  fs::path folder;
  /// These sentences say what was taken for granted.
  std::vector<std::string> assumptions;
};

/// Reads a script or a YAML or JSON config, followed by overrides, or reads overrides alone. Without a `trainer`, it
/// goes by the settings. The job would be started in `folder`. Throws InputError.
PeerJob read_peer_job(const std::vector<std::string>& arguments, const std::string& trainer, const fs::path& folder);

/// Returns the text of a script, a config or a file of tools, with line feeds as its line ends. Throws InputError.
std::string read_job_file(const fs::path& path);

/// Reads an object from a JSON or YAML file. Throws InputError.
Json read_job_config(const fs::path& path);

}  // namespace troupe
