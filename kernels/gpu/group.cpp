#include <algorithm>
#include <condition_variable>
#include <deque>
#include <limits>
#include <mutex>
#include <thread>

#include <ATen/ops/empty.h>
#include <c10/core/Event.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/error.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/group.hpp>
#include <troupe/kernels/gpu/memory.hpp>

namespace troupe::gpu {
namespace {

using Kind = Communicator::Kind;

/// Operations run on a stream of their own. One whose peer is lost would run for ever, and hold up any stream that
/// follows it. So a watchdog aborts the communicator at a failure, a stop or the deadline, which ends its kernels.
class Group final : public Collectives {
 public:
  Group(GroupOptions options, c10::Device device)
      : options_(std::move(options)),
        device_(device),
        stream_(driver()->new_stream(device, Priority::urgent)),
        watch_(options_) {
    const std::vector<std::string> gpus = options_.exchange(info(device).uuid);
    for (auto gpu = gpus.begin(); gpu != gpus.end(); ++gpu) {
      if (std::find(gpus.begin(), gpu, *gpu) == gpu) continue;
      throw InputError(
          "two ranks of a group have the GPU {}, and each needs its own. Lower trainer.ranks or "
          "rollout.tensor_parallel, or add GPUs",
          *gpu);
    }
    const std::string id = options_.exchange(options_.rank == 0 ? driver()->new_group_id() : "").front();
    communicator_ = driver()->connect(device, id, static_cast<int>(options_.rank), static_cast<int>(options_.size));
    wait(start(Operation(), [] {}));
    watchdog_ = std::jthread([this](const std::stop_token& closing) {
      std::condition_variable_any sleeping;
      std::unique_lock lock(mutex_);
      unless_failed([&] { driver()->make_current(device_); });
      while (!closing.stop_requested()) {
        sleeping.wait_for(lock, closing, std::chrono::milliseconds(20), [] { return false; });
        poll();
        // The host may be waiting for its own stream, which follows the operation.
        if (!failure_ && finished() < followed_) watch_.look();
      }
    });
  }

  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;

  ~Group() override {
    watchdog_ = {};
    communicator_.reset();
    for (Operation& operation : queue_) operation.open.reset();
    // Nothing says when an aborted kernel has let go of its memory.
    if (!queue_.empty()) std::ignore = new (std::nothrow) std::deque(std::move(queue_));
  }

  std::int64_t rank() const override { return static_cast<std::int64_t>(options_.rank); }
  std::int64_t size() const override { return static_cast<std::int64_t>(options_.size); }

  Ticket start_sum(std::span<float> values, std::shared_ptr<void> owner) override {
    return start(Kind::sum, std::as_writable_bytes(values), {std::move(owner)});
  }

  std::optional<Ticket> start_narrow_sum(std::span<std::byte> values, const std::shared_ptr<void>& owner) override {
    return start(Kind::narrow_sum, values, {owner});
  }

  Ticket start_scattered_sum(std::span<float> parts, std::shared_ptr<void> owner) override {
    return start(Kind::scattered_sum, std::as_writable_bytes(parts), {std::move(owner)});
  }

  Ticket start_gather(std::span<std::byte> parts, std::shared_ptr<void> owner) override {
    return start(Kind::gather, parts, {std::move(owner)});
  }

  Ticket start_exchange(Exchange exchange, std::shared_ptr<void> owner) override {
    return start({std::move(owner)}, [&] {
      mark(current_stream(device_)).block(stream_);
      communicator_->start(exchange, stream_);
    });
  }

  void start_together(const std::function<void()>& starts) override {
    const auto together = std::make_shared<Together>();
    together_ = together;
    starts();
    together_.reset();
    if (!together->buffers.empty()) start(together->kind, together->buffers, {together});
  }

  void wait(Ticket ticket) override {
    await([&] { return finished() >= ticket; });
  }

  void follow(Ticket ticket) override {
    const std::scoped_lock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    if (ticket <= finished()) return;
    followed_ = std::max(followed_, ticket);
    const std::optional<c10::Event>& done = queue_.at(ticket - finished() - 1).done;
    if (done) done->block(current_stream(device_));
  }

  std::vector<std::string> gather(const std::string& own) override {
    const auto all = std::make_shared<at::Tensor>(
        at::empty({static_cast<std::int64_t>(options_.size), std::ssize(own)}, at::dtype(at::kByte).device(device_)));
    all->select(0, static_cast<std::int64_t>(options_.rank)).copy_(borrow(std::as_bytes(std::span(own)), at::kByte));
    wait(start(Kind::gather, {static_cast<std::byte*>(all->data_ptr()), all->nbytes()}, {all, gather_grace_seconds}));
    const at::Tensor host = all->cpu();
    std::vector<std::string> by_rank(options_.size);
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      by_rank[rank].assign(static_cast<const char*>(host.const_data_ptr()) + rank * own.size(), own.size());
    }
    return by_rank;
  }

 private:
  struct Operation {
    std::shared_ptr<void> owner;
    /// The operation goes on for this long after a stop.
    double grace_seconds = 0;
    /// It is set once the operation is on the stream.
    std::optional<c10::Event> done;
    std::shared_ptr<void> open = open_collective();
  };

  struct Together {
    Kind kind = Kind::sum;
    std::vector<std::span<std::byte>> buffers;
    std::vector<std::shared_ptr<void>> owners;
  };

  /// It needs the lock.
  Ticket finished() const { return started_ - queue_.size(); }

  c10::Event mark(c10::Stream stream) const {
    c10::Event event(device_.type());
    event.record(stream);
    return event;
  }

  Ticket start(Kind kind, std::span<std::byte> bytes, Operation operation) {
    if (bytes.empty()) return started_;
    const std::shared_ptr<Together> together = together_.lock();
    if (!together) return start(kind, std::vector{bytes}, std::move(operation));
    ensure(together->buffers.empty() || together->kind == kind, "operations that start together are of one kind");
    together->kind = kind;
    together->buffers.push_back(bytes);
    together->owners.push_back(std::move(operation.owner));
    return started_ + 1;
  }

  Ticket start(Kind kind, const std::vector<std::span<std::byte>>& buffers, Operation operation) {
    return start(std::move(operation), [&] {
      mark(current_stream(device_)).block(stream_);
      communicator_->start(kind, buffers, stream_);
    });
  }

  Ticket start(Operation operation, const std::function<void()>& enqueue) {
    {
      const std::scoped_lock lock(mutex_);
      if (failure_) std::rethrow_exception(failure_);
      if (queue_.empty()) restart_clocks();
      queue_.push_back(std::move(operation));
      ++started_;
      unless_failed(enqueue);
    }
    await([&] { return queue_.empty() || queue_.back().done; });
    return started_;
  }

  void await(const std::function<bool()>& holds) {
    BlockWatch watch(options_);
    std::size_t open = 0;
    for (const double began = steady_seconds();;) {
      {
        const std::scoped_lock lock(mutex_);
        poll();
        if (holds()) return;
        if (failure_) std::rethrow_exception(failure_);
        if (std::exchange(open, queue_.size()) != queue_.size()) watch = BlockWatch(options_);
      }
      // The watchdog does not look while the group forms, which can take NCCL minutes.
      if (watchdog_.joinable()) watch.look();
      // Most operations take microseconds. One that takes longer waits for a peer.
      const double waited = steady_seconds() - began;
      if (waited < 5e-3) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 50, 2e-3)));
      }
    }
  }

  /// The next three functions need the lock.
  void restart_clocks() {
    deadline_ = steady_seconds() + options_.deadline_seconds;
    halt_at_ = std::numeric_limits<double>::infinity();
    watch_ = BlockWatch(options_);
  }

  void unless_failed(const std::function<void()>& action) {
    try {
      if (!failure_) action();
    } catch (...) {
      failure_ = std::current_exception();
      communicator_.reset();
    }
  }

  void poll() {
    unless_failed([&] {
      if (queue_.empty()) return;
      // An operation that a failure has ended looks finished too, so failures are asked for after the events.
      const auto running =
          std::ranges::find_if_not(queue_, [](const auto& one) { return one.done && one.done->query(); });
      if (communicator_->ready() && !queue_.back().done) queue_.back().done = mark(stream_);
      if (running != queue_.begin()) {
        queue_.erase(queue_.begin(), running);
        return restart_clocks();
      }
      const double now = steady_seconds();
      if (options_.stop.stop_requested()) halt_at_ = std::min(halt_at_, now + queue_.front().grace_seconds);
      if (now >= halt_at_) throw Halted();
      if (now > deadline_) throw PeerError("the other ranks did not answer within {} s", options_.deadline_seconds);
    });
  }

  GroupOptions options_;
  c10::Device device_;
  c10::Stream stream_;
  std::mutex mutex_;
  std::unique_ptr<Communicator> communicator_;
  /// These operations have started and not yet finished. The clocks are the first one's.
  std::deque<Operation> queue_;
  double deadline_ = 0, halt_at_ = 0;
  BlockWatch watch_;
  Ticket started_ = 0, followed_ = 0;
  /// It lives during start_together().
  std::weak_ptr<Together> together_;
  std::exception_ptr failure_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Collectives> join_group(GroupOptions options, c10::Device device) {
  return std::make_unique<Group>(std::move(options), device);
}

}  // namespace troupe::gpu
