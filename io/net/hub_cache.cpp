#include <algorithm>
#include <cctype>
#include <system_error>
#include <thread>

#include <unistd.h>

#include <troupe/io/error.hpp>
#include <troupe/io/net/hub_cache.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr std::chrono::milliseconds lock_poll{50};

std::string folder_of(std::string_view model) {
  std::string folder = is_dataset(model) ? "" : "models--";
  for (const char letter : model) folder += letter == '/' ? "--" : std::string{letter};
  return folder;
}

void make_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) {
    throw Error("cannot create {}: {}. Set HF_HOME to a folder that you can write", folder.string(), error.message());
  }
}

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

}  // namespace

bool is_plain_name(std::string_view name) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !name.empty() && name.size() <= 200 && name.front() != '.' && std::ranges::all_of(name, is_plain);
}

HubCache::HubCache(const fs::path& root, std::string_view model, std::chrono::milliseconds lock_timeout)
    : folder_(root / folder_of(model)), locks_(root / ".locks" / folder_of(model)), lock_timeout_(lock_timeout) {}

std::optional<std::string> HubCache::commit_of(const std::string& revision) const {
  if (revision.size() == 40 && revision.find_first_not_of("0123456789abcdef") == std::string::npos) return revision;
  const fs::path ref = folder_ / "refs" / revision;
  if (!is_file(ref)) return std::nullopt;
  std::string commit(trim_end(read_file(ref)));
  if (!is_plain_name(commit)) return std::nullopt;
  return commit;
}

bool HubCache::has(const std::string& commit, std::string_view file) const { return is_file(snapshot(commit) / file); }

bool HubCache::is_marked_absent(const std::string& commit, std::string_view file) const {
  return is_file(absent_mark(commit, file));
}

bool HubCache::is_writable() const { return ::access(folder_.c_str(), W_OK) == 0; }

void HubCache::set_commit(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  // Two writers would share write_file's temporary name.
  const File held = lock("main", [](std::size_t) {});
  const fs::path ref = folder_ / "refs" / revision;
  make_folder(ref.parent_path());
  // The file has no newline, since huggingface_hub takes the whole file for the commit.
  write_file(ref, commit);
}

void HubCache::mark_absent(const std::string& commit, std::string_view file) const {
  const fs::path mark = absent_mark(commit, file);
  make_folder(mark.parent_path());
  const File empty(mark, File::Mode::append);
}

File HubCache::lock(const std::string& etag, const std::function<void(std::size_t)>& waiting) const {
  using Clock = std::chrono::steady_clock;
  make_folder(locks_);
  make_folder(folder_ / "blobs");
  const fs::path path = locks_ / (etag + ".lock");
  auto deadline = Clock::now() + lock_timeout_;
  for (std::size_t written = 0;; std::this_thread::sleep_for(lock_poll)) {
    // The file is opened anew each time, because some versions of huggingface_hub's lock remove the file on release.
    File file(path, File::Mode::append);
    if (file.try_lock()) return file;
    if (const std::size_t size = partial_size(etag); size > written) {
      written = size;
      deadline = Clock::now() + lock_timeout_;
    }
    if (Clock::now() > deadline) {
      throw Error("another process holds {} and its download does not advance. End it, then try again", path.string());
    }
    waiting(written);
  }
}

void HubCache::link(const std::string& commit, std::string_view file, const std::string& etag) const {
  const fs::path pointer = snapshot(commit) / file;
  make_folder(pointer.parent_path());
  // A link whose blob was deleted may be in the way.
  fs::remove(pointer);
  std::error_code error;
  fs::create_symlink(blob(etag).lexically_relative(pointer.parent_path()), pointer, error);
  // On a file system without links the snapshot holds the content itself, as with huggingface_hub.
  if (error && !is_file(pointer)) rename_durably(blob(etag), pointer);
}

fs::path HubCache::absent_mark(const std::string& commit, std::string_view file) const {
  return folder_ / ".no_exist" / commit / file;
}

std::size_t HubCache::partial_size(const std::string& etag) const {
  std::size_t largest = 0;
  // huggingface_hub puts a random part between the etag and ".incomplete".
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / "blobs")) {
    if (!entry.path().filename().string().starts_with(etag + '.')) continue;
    std::error_code gone;
    const std::size_t size = entry.file_size(gone);
    if (!gone) largest = std::max(largest, size);
  }
  return largest;
}

}  // namespace troupe
