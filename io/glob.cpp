#include <memory>
#include <set>
#include <span>

#include <glob.h>

#include <troupe/io/glob.hpp>

namespace troupe {
namespace {

/// Adds the files that `parts` match in `folder`, whose own name is no pattern.
void add_matches(const fs::path& folder, std::span<const fs::path> parts, std::set<fs::path>& matches) {
  std::error_code absent;
  if (parts.empty()) {
    if (!fs::is_directory(folder, absent)) matches.insert(folder);
    return;
  }
  if (fs::exists(fs::symlink_status(folder / parts[0], absent)))
    return add_matches(folder / parts[0], parts.subspan(1), matches);

  std::string literal;
  for (const char letter : folder.string()) literal += letter == '/' ? "/" : std::string{'\\', letter};
  glob_t found{};
  const std::unique_ptr<glob_t, decltype(&::globfree)> owner(&found, &::globfree);
  ::glob((literal / parts[0]).c_str(), 0, nullptr, &found);
  // libc takes `**` for `*`, so here it stays in place for each folder that it matches.
  const bool is_deep = parts[0] == "**";
  if (is_deep) add_matches(folder, parts.subspan(1), matches);
  for (const char* match : std::span(found.gl_pathv, found.gl_pathc)) {
    const bool descends = is_deep && fs::is_directory(fs::symlink_status(match, absent));
    if (descends || !is_deep || parts.size() == 1) add_matches(match, parts.subspan(descends ? 0 : 1), matches);
  }
}

}  // namespace

std::vector<fs::path> glob(const fs::path& pattern) {
  const fs::path from_root = fs::absolute(pattern).relative_path();
  std::set<fs::path> matches;
  add_matches("/", std::vector<fs::path>(from_root.begin(), from_root.end()), matches);
  return {matches.begin(), matches.end()};
}

}  // namespace troupe
