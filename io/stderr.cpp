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

/// Not through stdio, whose lock a blocked thread would hold against all others.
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
    if (is_stuck_ && kept_.size() + text.size() > max_kept_bytes) {
      if (!std::exchange(has_dropped_, true)) kept_ += "(nobody was reading, so some lines are left out here)\n";
      return;
    }
    kept_ += text;
    const std::uint64_t ticket = ++given_;
    changed_.notify_all();
    if (!is_stuck_ && !changed_.wait_for(lock, patience, [&] { return written_ >= ticket; })) is_stuck_ = true;
  }

 private:
  void run() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return written_ < given_; });
      const std::string text = std::exchange(kept_, {});
      const std::uint64_t ticket = given_;
      has_dropped_ = false;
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
  /// Counts of texts.
  std::uint64_t given_ = 0, written_ = 0;
  bool is_stuck_ = false, has_dropped_ = false;
};

}  // namespace

void write_stderr(std::string_view text) {
  // Never destroyed, since its thread may be stuck.
  static auto* const writer = new Writer;
  writer->write(text);
}

}  // namespace troupe
