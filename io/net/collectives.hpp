#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include <troupe/io/clock.hpp>

namespace troupe {

/// The two sides of an all-to-all. Each is divided into consecutive parts, of so many bytes for each rank.
struct Exchange {
  const std::byte* sent;
  std::byte* received;
  std::vector<std::uint64_t> sent_bytes, received_bytes;
};

/// Operations that all ranks of a group start in the same order, and that run in the background. One thread uses it.
///
/// A wait throws PeerError if a peer fails or the deadline passes, and Halted once a stop is requested. The group is of
/// no use after that.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual std::int64_t rank() const = 0;
  virtual std::int64_t size() const = 0;

  /// A ticket names an operation, and with it all that were started before.
  using Ticket = std::uint64_t;

  /// Starts to replace `values` by their sum over the ranks. Every rank gets the same bits. `owner` keeps the memory
  /// alive, for good if the group breaks, since peers may still be reading it.
  virtual Ticket start_sum(std::span<float> values, std::shared_ptr<void> owner) = 0;
  /// Starts a reduce-scatter. `parts` has one equal part for each rank. Each rank gets the sum of its own part, and its
  /// other parts are lost.
  virtual Ticket start_scattered_sum(std::span<float> parts, std::shared_ptr<void> owner) = 0;
  /// Starts an all-gather. `parts` has one equal part for each rank, which is filled from that rank.
  virtual Ticket start_gather(std::span<std::byte> parts, std::shared_ptr<void> owner) = 0;
  /// Starts to send each rank its part, and to receive that rank's. Any part may be empty.
  virtual Ticket start_exchange(Exchange exchange, std::shared_ptr<void> owner) = 0;
  /// Works as start_sum() does, for bfloat16. Only a group of GPUs supports it, and any other returns nothing.
  virtual std::optional<Ticket> start_narrow_sum(std::span<std::byte> /*values*/,
                                                 const std::shared_ptr<void>& /*owner*/) {
    return std::nullopt;
  }
  /// Calls `starts`, whose sums or gathers a GPU then launches as one operation. They must be of one kind.
  virtual void start_together(const std::function<void()>& starts) { starts(); }

  virtual void wait(Ticket ticket) = 0;
  /// Makes the caller's later work follow the operation. On a GPU only its stream waits, and so a failure shows only in
  /// a later call. What was computed meanwhile has no meaning, and must not leave the rank before a wait().
  virtual void follow(Ticket ticket) { wait(ticket); }
  /// Waits for all that was started, and returns each rank's `own`. They must have one size. A stop does not end it at
  /// once, so that it succeeds on all ranks or on none, and a step can be decided on it.
  virtual std::vector<std::string> gather(const std::string& own) = 0;
};

/// A stop lets gather() go on for this long. Ranks that have all come to it finish within milliseconds.
inline constexpr double gather_grace_seconds = 5;

struct GroupOptions {
  std::size_t rank = 0, size = 1;
  /// This function gathers by other means, so that the ranks can find each other.
  std::function<std::vector<std::string>(const std::string& own)> exchange;
  /// The devices are written as in UCX_NET_DEVICES.
  std::string devices = "lo";
  /// Each operation has this long, the wait for slower ranks included.
  double deadline_seconds = 60;
  std::stop_token stop;
  /// This function is called twice a second, from any thread, during a wait in which nothing has finished for
  /// `blocked_seconds`.
  std::function<void()> on_blocked;
  double blocked_seconds = 0;
};

/// Calls GroupOptions::on_blocked during one wait in which nothing finishes.
class BlockWatch {
 public:
  explicit BlockWatch(const GroupOptions& options) : options_(&options), next_(options.blocked_seconds) {}

  /// Calls on_blocked if that is due. Call it often.
  void look() {
    const double waited = clock_.seconds();
    if (waited < next_ || !options_->on_blocked) return;
    next_ = waited + 0.5;
    options_->on_blocked();
  }

 private:
  const GroupOptions* options_;
  AwakeClock clock_;
  double next_;
};

/// Joins a group for host memory, through UCC. Returns once all ranks have come. A ucx::Context must have been made
/// before.
std::unique_ptr<Collectives> join_ucc_group(GroupOptions options);

}  // namespace troupe
