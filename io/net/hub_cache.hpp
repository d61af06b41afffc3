#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/files.hpp>

namespace troupe {

/// Whether a commit or etag is safe as the name of one file.
bool is_plain_name(std::string_view name);

/// Whether this is `datasets/org/name`, as the hub's addresses have it, and not a model.
inline bool is_dataset(std::string_view repository) { return std::ranges::count(repository, '/') == 2; }

/// One model's part of the cache that huggingface_hub keeps. That of `datasets/org/name` is `datasets--org--name`.
///
///     models--org--name/blobs/ETAG              content
///     models--org--name/snapshots/COMMIT/FILE   a relative link to its blob
///     models--org--name/.no_exist/COMMIT/FILE   an empty mark: the commit has no such file
///     models--org--name/refs/REVISION           COMMIT
///     .locks/models--org--name/ETAG.lock        held with flock by whoever writes the blob
class HubCache {
 public:
  HubCache(const fs::path& root, std::string_view model, std::chrono::milliseconds lock_timeout);

  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  fs::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
  fs::path partial_blob(const std::string& etag) const { return blob(etag + ".incomplete"); }

  /// Returns the path of a file that Troupe itself keeps in the cache.
  fs::path note(const std::string& name) const { return folder_ / name; }

  /// Returns the commit of a revision, which is a branch, a tag, or a commit itself.
  std::optional<std::string> commit_of(const std::string& revision) const;
  bool has(const std::string& commit, std::string_view file) const;
  bool is_marked_absent(const std::string& commit, std::string_view file) const;
  bool is_writable() const;

  void set_commit(const std::string& revision, const std::string& commit) const;
  void mark_absent(const std::string& commit, std::string_view file) const;
  /// Takes the right to write a blob, and until then tells `waiting` how many bytes its holder has written.
  File lock(const std::string& etag, const std::function<void(std::size_t)>& waiting) const;
  /// Makes a finished blob appear in a snapshot.
  void link(const std::string& commit, std::string_view file, const std::string& etag) const;

 private:
  fs::path absent_mark(const std::string& commit, std::string_view file) const;
  std::size_t partial_size(const std::string& etag) const;

  fs::path folder_;
  fs::path locks_;
  std::chrono::milliseconds lock_timeout_;
};

}  // namespace troupe
