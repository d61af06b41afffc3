#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/files.hpp>

namespace troupe {
namespace {

int open_flags(File::Mode mode) {
  if (mode == File::Mode::read) return O_RDONLY;
  if (mode == File::Mode::secret) return O_WRONLY | O_CREAT | O_EXCL;
  return O_WRONLY | O_CREAT | (mode == File::Mode::append ? O_APPEND : O_TRUNC);
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

std::string last_error() { return std::generic_category().message(errno); }

File::File(fs::path path, Mode mode)
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), open_flags(mode) | O_CLOEXEC, mode == Mode::secret ? 0600 : 0666)) {
  if (descriptor_) return;
  if (mode == Mode::read) throw InputError("cannot read {}: {}. Check the path", path_.string(), last_error());
  throw Error("cannot write {}: {}", path_.string(), last_error());
}

File File::nameless(const fs::path& folder) {
  std::error_code reported_below;
  fs::create_directories(folder, reported_below);
  // This avoids O_TMPFILE, which network file systems lack.
  std::string name = folder / ".troupe-XXXXXX";
  Descriptor descriptor(::mkostemp(name.data(), O_CLOEXEC));
  if (!descriptor) throw Error("cannot write to {}: {}", folder.string(), last_error());
  ::unlink(name.c_str());
  return {folder, std::move(descriptor)};
}

std::size_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_.get(), &status) != 0) throw Error("cannot read {}: {}", path_.string(), last_error());
  return static_cast<std::size_t>(status.st_size);
}

void File::read_at(std::size_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = ::pread(descriptor_.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw InputError("cannot read {}: {}", path_.string(), last_error());
    if (count == 0) throw InputError("{} is cut short. Copy or download it again", path_.string());
    offset += count;
    out = out.subspan(count);
  }
}

void File::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_.get(), bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw Error("cannot write {}: {}", path_.string(), last_error());
    bytes = bytes.subspan(count);
  }
}

void File::write_at(std::size_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw Error("cannot write {}: {}", path_.string(), last_error());
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::sync() {
  // EINVAL means that this file system cannot sync this kind of file, as some cannot a folder.
  if (::fsync(descriptor_.get()) != 0 && errno != EINVAL)
    throw Error("cannot write {}: {}", path_.string(), last_error());
}

bool File::try_lock() {
  // Some cluster file systems have no locks. Going on unlocked is better than refusing to run there.
  return ::flock(descriptor_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

std::string read_file(const fs::path& path) { return read_bounded(path, SIZE_MAX); }

void link_or_copy(const fs::path& from, const fs::path& to) {
  if (::link(from.c_str(), to.c_str()) == 0) return;
  fs::copy_file(from, to);
  File(to, File::Mode::read).sync();
}

void write_file(const fs::path& path, std::string_view content, File::Mode mode) {
  fs::path partial = path;
  partial += ".partial";
  if (mode == File::Mode::secret) fs::remove(partial);
  File file(partial, mode);
  file.write(content);
  file.sync();
  rename_durably(partial, path);
}

void rename_durably(const fs::path& from, const fs::path& to) {
  fs::rename(from, to);
  File(fs::absolute(to).parent_path(), File::Mode::read).sync();
}

void check_writable(const fs::path& folder, std::string_view what) {
  fs::path nearest = fs::absolute(folder);
  for (std::error_code unknown; !fs::exists(nearest, unknown);) nearest = nearest.parent_path();
  if (fs::is_directory(nearest) && ::access(nearest.c_str(), W_OK | X_OK) == 0) return;
  throw InputError("{}: {} is not a folder that you may write to. Choose another place", what, nearest.string());
}

fs::path resolve_path(std::string_view path, const fs::path& base) {
  const char* home = std::getenv("HOME");
  const bool at_home = home != nullptr && (path == "~" || path.starts_with("~/"));
  const fs::path joined = at_home ? fs::path(std::string(home).append(path.substr(1))) : base / path;
  const fs::path resolved = fs::absolute(joined).lexically_normal();
  return resolved.has_filename() ? resolved : resolved.parent_path();
}

}  // namespace troupe
