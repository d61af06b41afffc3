#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include <poll.h>
#include <unistd.h>

#include <troupe/io/stderr.hpp>

namespace troupe {
namespace {

constexpr std::size_t max_kept_bytes = 1 << 20;
constexpr std::chrono::seconds patience{1};

/// Writes the text without stdio, whose lock a blocked thread would hold against all others.
void write_all(std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = ::write(STDERR_FILENO, text.data(), text.size());
    if (count < 0 && errno != EINTR && errno != EAGAIN) return;
    if (pollfd room{STDERR_FILENO, POLLOUT, 0}; count < 0) ::poll(&room, 1, -1);
    if (count > 0) text.remove_prefix(count);
  }
}

/// A thread does the writing, so that only it can be stuck.
class Writer {
 public:
  Writer() { std::thread(&Writer::run, this).detach(); }

  void write(std::string_view text) {
    std::unique_lock lock(mutex_);
    if (kept_.size() > max_kept_bytes) {
      kept_.replace(0, kept_.find('\n', kept_.size() / 2), "(nobody was reading, so some lines are left out here)");
    }
    kept_ += text;
    const std::uint64_t ticket = ++given_;
    changed_.notify_all();
    if (!is_stuck_ && !changed_.wait_for(lock, patience, [&] { return written_ >= ticket; })) is_stuck_ = true;
  }

  void drain(std::chrono::seconds limit) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, limit, [&] { return written_ == given_; });
  }

 private:
  void run() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return written_ < given_; });
      const std::string text = std::exchange(kept_, {});
      const std::uint64_t ticket = given_;
      lock.unlock();
      write_all(text);
      lock.lock();
      written_ = ticket;
      is_stuck_ = is_stuck_ && written_ < given_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::string kept_;
  /// These count the texts that were given and written.
  std::uint64_t given_ = 0, written_ = 0;
  bool is_stuck_ = false;
};

/// Returns the writer, which is never destroyed, since its thread may be stuck.
Writer& writer() {
  static auto* const one = new Writer;
  return *one;
}

}  // namespace

void write_stderr(std::string_view text) { writer().write(text); }

void drain_stderr() { writer().drain(std::chrono::seconds(30)); }

}  // namespace troupe
