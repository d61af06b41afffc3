#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace troupe {

namespace fs = std::filesystem;

/// A file descriptor that closes with this object.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// Returns the message for errno.
std::string last_error();

/// An open file. Every failure throws an error that names it.
class File {
 public:
  /// A `secret` file is a new one that only this user can read.
  enum class Mode : std::uint8_t { read, replace, append, secret };

  /// Throws InputError if a file to read cannot be opened.
  File(fs::path path, Mode mode);

  /// Opens a new file to read and write. It is made in `folder`, but has no name there.
  static File nameless(const fs::path& folder);

  const fs::path& path() const { return path_; }
  int descriptor() const { return descriptor_.get(); }
  std::size_t size() const;
  /// Fills `out` from `offset`; a file that ends before that is bad input.
  void read_at(std::size_t offset, std::span<std::byte> out) const;
  void write(std::span<const std::byte> bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  /// Threads may write different parts at once.
  void write_at(std::size_t offset, std::span<const std::byte> bytes) const;
  /// Waits until all that was written is on the disk.
  void sync();
  /// Takes an exclusive lock that ends with this object or its process. Returns false if another holds it.
  bool try_lock();

 private:
  File(fs::path path, Descriptor descriptor) : path_(std::move(path)), descriptor_(std::move(descriptor)) {}

  fs::path path_;
  Descriptor descriptor_;
};

std::string read_file(const fs::path& path);

/// Gives a file that never changes a second name, or where the file system cannot do that, a copy.
void link_or_copy(const fs::path& from, const fs::path& to);

/// Replaces `path` atomically and durably.
void write_file(const fs::path& path, std::string_view content, File::Mode mode = File::Mode::replace);

/// Renames a file or folder, and waits until the new name is on the disk.
void rename_durably(const fs::path& from, const fs::path& to);

/// Throws InputError, which starts with `what`, unless `folder` is one that can be written or can be made.
void check_writable(const fs::path& folder, std::string_view what);

/// Expands a leading `~`, and starts a relative path at `base`. The result is absolute.
fs::path resolve_path(std::string_view path, const fs::path& base);

}  // namespace troupe
