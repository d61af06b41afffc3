#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/json_setting.hpp>

namespace troupe {

/// The run file's section `agent`.
struct AgentConfig {
  std::string path, module, function, interpreter;
  JsonSetting kwargs;
  std::vector<std::string> command;

  std::int64_t max_context_tokens{}, max_branches{};
  double timeout_seconds{};
  std::optional<double> timeout_score;
  std::optional<std::int64_t> workers;
  std::int64_t concurrency{}, retries{};
};

/// The run file's section `gateway`.
struct GatewayConfig {
  std::string host, public_host, certificate, private_key;
  std::int64_t port{}, max_connections{};
};

}  // namespace troupe
