#pragma once

#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <troupe/engine/trajectory/records.hpp>
#include <troupe/io/calls/call.hpp>

namespace troupe {

/// What other threads leave for the one that owns it.
template <class Delivery>
class Inbox {
 public:
  struct Content {
    std::vector<Delivery> deliveries;
    /// The events have no time yet. One with a pid is about a process that answers calls.
    std::vector<Event> events;
    /// This says why the run cannot go on, and is empty if it can.
    std::string failure;
  };

  /// `wake` is called at the first post after each take().
  explicit Inbox(std::function<void()> wake) : wake_(std::move(wake)) {}

  void deliver(Delivery delivery) {
    post([&] { content_.deliveries.push_back(std::move(delivery)); });
  }

  void fail(std::string why) {
    post([&] { content_.failure = std::move(why); });
  }

  /// Returns the listener for a pool whose processes count as the ranks of `role` from `first_rank` on.
  std::function<void(CallNotice)> listener(const char* role, std::int64_t first_rank, const std::string& label) {
    return [=, this](const CallNotice& notice) {
      post([&] {
        content_.events.push_back({.name = notice.name,
                                   .role = role,
                                   .rank = first_rank + notice.slot,
                                   .pid = notice.pid,
                                   .detail = label + notice.text});
      });
    };
  }

  Content take() {
    const std::scoped_lock lock(mutex_);
    woken_ = false;
    return std::exchange(content_, {});
  }

 private:
  void post(const auto& add) {
    std::unique_lock lock(mutex_);
    add();
    if (std::exchange(woken_, true)) return;
    lock.unlock();
    wake_();
  }

  std::function<void()> wake_;
  std::mutex mutex_;
  Content content_;
  bool woken_ = false;
};

}  // namespace troupe
