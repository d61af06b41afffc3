#include <algorithm>
#include <cmath>
#include <fstream>

#include <troupe/engine/checkpoint/logs.hpp>
#include <troupe/io/error.hpp>

namespace troupe {

void read_log(const fs::path& path, const std::function<void(const Json&)>& visit, std::size_t from,
              std::size_t bytes) {
  std::ifstream log(path);
  log.seekg(static_cast<std::streamoff>(from));
  for (std::string text; bytes > 0 && std::getline(log, text) && !log.eof();) {
    bytes -= std::min(bytes, text.size() + 1);
    if (text.ends_with(',')) text.pop_back();
    Json line;
    try {
      line = parse_json(text, path.string());
    } catch (const InputError&) {
      continue;
    }
    if (number_in(line, "format_version") > log_format_version) {
      throw InputError("{}", unknown_version(path, line["format_version"], log_format_version));
    }
    if (line.is_object()) visit(line);
  }
}

double number_in(const Json& line, const std::string& key) {
  const auto found = line.find(key);
  return found != line.end() && found->is_number() ? found->get<double>() : NAN;
}

std::string text_in(const Json& line, const std::string& key) {
  const auto found = line.find(key);
  return found != line.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string figure_text(double value) { return std::isnan(value) ? "-" : fmt::format("{:.2f}", value); }

std::string clock_text(double seconds) {
  const auto whole = static_cast<std::int64_t>(std::fmin(std::fmax(0.0, seconds), 1e12));
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace troupe
