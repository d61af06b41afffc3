#include <algorithm>
#include <span>

#include <troupe/io/calls/sources.hpp>
#include <troupe/io/files.hpp>

namespace troupe {

Sources sources_of_command(const std::vector<std::string>& command) {
  // Anything larger is an interpreter or data.
  constexpr std::uintmax_t max_bytes = 1 << 20;
  Sources sources;
  for (const std::string& word : std::span(command).first(std::min<std::size_t>(2, command.size()))) {
    std::error_code absent;
    if (!fs::is_regular_file(word, absent) || fs::file_size(word, absent) > max_bytes) continue;
    sources[word] = read_file(word);
  }
  return sources;
}

std::string first_change(const Sources& sources) {
  for (const auto& [path, text] : sources) {
    if (read_file(path) != text)
      return path + " has changed since the run started. Undo that, or go on with --allow-changes";
  }
  return "";
}

}  // namespace troupe
