#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <troupe/engine/config/json_setting.hpp>

namespace troupe {

/// The run file's section `teacher`, or one of its parts.
struct TeacherConfig {
  std::string path, revision, name;
  double weight{};
  std::int64_t workers{};
  std::vector<std::string> data_source;
  JsonSetting parts;
};

}  // namespace troupe
