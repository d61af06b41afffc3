#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace troupe {

/// Paths, patterns, and splits on the hub. One string stands for a list of it alone.
struct DataFiles : std::vector<std::string> {
  /// This prefix starts an entry that is no path.
  static constexpr std::string_view hub_prefix = "hub:";

  using vector::operator=;
  DataFiles& operator=(const std::string& one) {
    assign(one.empty() ? 0 : 1, one);
    return *this;
  }
};

/// The run file's section `data`.
struct DataConfig {
  DataFiles train, validation;
  std::string task, prompt_field, answer_field, source_field, prompt_template, system_prompt, answer_pattern;
  std::int64_t max_prompt_tokens{};
  bool chat{}, shuffle{};
  std::string completion_field;
};

}  // namespace troupe
