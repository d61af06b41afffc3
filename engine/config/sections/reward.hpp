#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/config/json_setting.hpp>

namespace troupe {

/// The run file's section `reward`, or one of its parts.
struct RewardConfig {
  std::string type, pattern;
  double right{}, wrong{};
  std::optional<double> no_answer;

  std::string path, module, function, signature, interpreter;
  std::vector<std::string> command;
  std::string url, token_variable;
  JsonSetting kwargs;

  std::optional<std::int64_t> workers, concurrency;
  double timeout_seconds{};
  std::optional<double> timeout_score;
  std::int64_t retries{};

  JsonSetting parts;
  std::string name;
  double weight{};
  std::vector<std::string> data_source;
  bool keep_special_tokens{};
  std::string revision, model, prompt;
};

}  // namespace troupe
