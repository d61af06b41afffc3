#pragma once

#include <string>

#include <troupe/engine/config/json_setting.hpp>

namespace troupe {

/// The run file's section `model`.
struct ModelConfig {
  std::string path, device, dtype;
  bool random_weights{};
  JsonSetting config_overrides, template_arguments;
  /// This is the template's text.
  std::string chat_template;
  std::string revision;
};

}  // namespace troupe
