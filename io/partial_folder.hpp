#pragma once

#include <troupe/io/files.hpp>

namespace troupe {

/// A folder under a name of its own until it is whole. If it never is, it is removed, which on a full disk gives the
/// room back.
class PartialFolder {
 public:
  explicit PartialFolder(fs::path target);
  PartialFolder(const PartialFolder&) = delete;
  PartialFolder& operator=(const PartialFolder&) = delete;
  ~PartialFolder();

  const fs::path& path() const { return path_; }
  const fs::path& target() const { return target_; }
  void commit() { rename_durably(path_, target_); }

 private:
  fs::path target_, path_;
};

/// Removes a folder. It takes the name away first, so that a kill cannot leave half a folder under it.
void remove_whole(const fs::path& folder);

/// Removes what a killed process left half written or half removed in `parent`, if that exists.
void remove_partial_folders(const fs::path& parent);

}  // namespace troupe
