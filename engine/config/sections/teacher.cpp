#include <algorithm>

#include <troupe/engine/config/declare.hpp>
#include <troupe/engine/config/sections/locate.hpp>
#include <troupe/engine/config/sections/parts.hpp>
#include <troupe/engine/config/sections/teacher.hpp>

namespace troupe {
namespace {

void locate_parts(Json& parts, const fs::path& base, std::string_view /*where*/) {
  if (!parts.is_array()) return;
  for (Json& part : parts) {
    if (part.contains("path")) locate_folder_or_name(part["path"], base);
  }
}

}  // namespace

std::vector<Key> keys_of(TeacherConfig& teacher) {
  using namespace declare;
  return {
      {"teacher.path", &teacher.path, nullptr, folder_or_name(), same,
       "The model to [distil from](algorithms.md#distillation): a Hugging Face folder, or a name on the hub."},
      {"teacher.revision", &teacher.revision, nullptr, Rule{}, may_change,
       "Its branch, tag or commit on the hub: by default `main`."},
      {"teacher.weight", &teacher.weight, 1.0, from(0), same, "Multiplies the teacher's term in a token's advantage."},
      {"teacher.workers", &teacher.workers, 1, from(1, 1024), may_change,
       "Copies of the teacher, each with a device of its own."},
      {"teacher.data_source", &teacher.data_source, Json::array(), Rule{.or_one = true}, same,
       "It scores only the rows of these data sources. A final `*` stands for any ending."},
      {"teacher.name", &teacher.name, nullptr, Rule{}, may_change,
       "Its role's name in the logs: by default `teacher`, `teacher_2` and so on."},
      {"teacher.parts", &teacher.parts, nullptr, Rule{.list = true, .prepare = locate_parts}, same,
       "Several teachers, each an object of these keys. Keys beside `parts` are their defaults."},
  };
}

std::vector<TeacherConfig> parts_of(const TeacherConfig& teacher, const Require& require) {
  std::vector<TeacherConfig> parts;
  if (teacher.parts.text.empty()) {
    TeacherConfig only = teacher;
    if (given_keys(keys_of(only)).empty()) return parts;
    require(!only.path.empty(), "teacher.path is missing. Set it to a folder or a name on the hub");
    parts.push_back(only);
  }
  for (const Json& object : objects_of(teacher.parts, "teacher.parts", require)) {
    const std::string at = fmt::format("teacher.parts[{}]", parts.size());
    TeacherConfig& part = parts.emplace_back(teacher);
    set_part(keys_of(part), object, at, require);
    require(!part.path.empty(), fmt::format("{}.path is missing. Set it to a folder or a name on the hub", at));
    for (const TeacherConfig& earlier : std::span(parts).first(parts.size() - 1)) {
      const bool overlaps = std::ranges::find_first_of(part.data_source, earlier.data_source) != part.data_source.end();
      require(
          !overlaps && !(part.data_source.empty() && earlier.data_source.empty()),
          fmt::format(
              "{} is for the same rows as an earlier teacher, and a row has only one. Give each its own data_source",
              at));
    }
  }
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].name.empty()) parts[i].name = i == 0 ? "teacher" : fmt::format("teacher_{}", i + 1);
  }
  return parts;
}

}  // namespace troupe
