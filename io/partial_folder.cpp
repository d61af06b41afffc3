#include <vector>

#include <fmt/format.h>

#include <troupe/io/partial_folder.hpp>

namespace troupe {
namespace {

// What is being written or removed has this in place of its name.
constexpr std::string_view partial_suffix = ".troupe-partial";

fs::path partial_name(const fs::path& path) {
  return path.parent_path() / fmt::format(".{}{}", path.filename().string(), partial_suffix);
}

}  // namespace

PartialFolder::PartialFolder(fs::path target) : target_(std::move(target)), path_(partial_name(target_)) {
  fs::remove_all(path_);
  fs::create_directories(path_);
}

PartialFolder::~PartialFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void remove_whole(const fs::path& folder) {
  fs::rename(folder, partial_name(folder));
  // On NFS the removal fails while a file is open. The next run clears what is left.
  std::error_code ignored;
  fs::remove_all(partial_name(folder), ignored);
}

void remove_partial_folders(const fs::path& parent) {
  if (!fs::is_directory(parent)) return;
  const std::vector<fs::path> entries(fs::directory_iterator(parent), {});
  for (const fs::path& entry : entries) {
    if (entry.extension() == partial_suffix) fs::remove_all(entry);
  }
}

}  // namespace troupe
