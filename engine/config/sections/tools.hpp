#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <troupe/engine/config/json_setting.hpp>

namespace troupe {

/// The run file's section `tools`.
struct ToolsConfig {
  std::string path, module, interpreter, user_method;
  JsonSetting functions;
  std::vector<std::string> command;

  std::string format;
  std::int64_t max_turns{}, max_calls{}, max_output_bytes{};
  double timeout_seconds{}, reward_weight{};
  std::int64_t workers{}, concurrency{}, retries{};
};

}  // namespace troupe
