#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <limits>
#include <mutex>
#include <numeric>
#include <thread>

#include <fmt/ranges.h>
#include <ucc/api/ucc.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/net/collectives.hpp>

namespace troupe {
namespace {

// A sum goes in pieces whose scratch memory comes from UCC's pool and stays in the cache, a few at a time.
constexpr std::size_t piece_values = std::size_t{1} << 18, pieces_in_flight = 4;

template <class T>
ucc_coll_args_t in_place(ucc_coll_type_t type, std::span<T> values) {
  ucc_coll_args_t args{.mask = UCC_COLL_ARGS_FIELD_FLAGS, .coll_type = type};
  args.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
  args.op = UCC_OP_SUM;
  args.src.info = args.dst.info = {values.data(), values.size(),
                                   std::is_same_v<T, float> ? UCC_DT_FLOAT32 : UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
  return args;
}

template <class Failure = Error>
void check(ucc_status_t status, std::string_view action) {
  if (status != UCC_OK) throw Failure("UCC could not {}: {}", action, ucc_status_string(status));
}

/// Returns the process's one UCC library, which is never closed, since opening or closing another would reset tables
/// that running groups use.
ucc_lib_h library() {
  static auto* const handle = [] {
    ucc_lib_config_h config = nullptr;
    check(ucc_lib_config_read(nullptr, nullptr, &config), "read its UCC_ variables");
    ucc_lib_params_t params{};
    params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCC_THREAD_MULTIPLE;
    ucc_lib_h opened = nullptr;
    const ucc_status_t status = ucc_init(&params, config, &opened);
    ucc_lib_config_release(config);
    check(status, "start");
    return opened;
  }();
  return handle;
}

/// UCC has no descriptor to sleep on, and does not say whether a poll did anything. One that takes long has moved data.
/// After a run of quick ones the peers are late, and this leaves them the core.
class Backoff {
 public:
  void polled(double started) {
    const double now = steady_seconds();
    if (now - started > 10e-6) busy_at_ = now;
    const double idle = now - busy_at_;
    if (idle < 500e-6) return std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(idle / 8, 2e-3)));
  }

 private:
  double busy_at_ = steady_seconds();
};

class UccGroup final : public Collectives {
 public:
  explicit UccGroup(GroupOptions options) : options_(std::move(options)) {
    open_context();
    open_team();
    is_awaited_ = false;
    thread_ = std::jthread([this](const std::stop_token& closing) { run(closing); });
  }

  UccGroup(const UccGroup&) = delete;
  UccGroup& operator=(const UccGroup&) = delete;

  ~UccGroup() override {
    thread_ = {};
    if (!queue_.empty()) {
      // UCC cannot cancel an operation, so what it uses has to stay.
      std::ignore = new (std::nothrow) std::deque(std::move(queue_));
      return;
    }
    // Closing a network connection waits for the peer, which never answers if a stop has made it leave as above.
    if (options_.stop.stop_requested() && !options_.devices.empty()) return;
    while (ucc_team_destroy(team_) == UCC_INPROGRESS) ucc_context_progress(context_);
    ucc_context_destroy(context_);
  }

  std::int64_t rank() const override { return static_cast<std::int64_t>(options_.rank); }
  std::int64_t size() const override { return static_cast<std::int64_t>(options_.size); }

  Ticket start_sum(std::span<float> values, std::shared_ptr<void> owner) override {
    for (std::size_t first = 0; first < values.size(); first += piece_values) {
      start({in_place(UCC_COLL_TYPE_ALLREDUCE, values.subspan(first, std::min(piece_values, values.size() - first))),
             owner});
    }
    return started_;
  }

  Ticket start_scattered_sum(std::span<float> parts, std::shared_ptr<void> owner) override {
    return start({in_place(UCC_COLL_TYPE_REDUCE_SCATTER, parts), std::move(owner)});
  }

  Ticket start_gather(std::span<std::byte> parts, std::shared_ptr<void> owner) override {
    return start({in_place(UCC_COLL_TYPE_ALLGATHER, parts), std::move(owner)});
  }

  Ticket start_exchange(Exchange exchange, std::shared_ptr<void> owner) override {
    struct Held {
      Exchange exchange;
      std::shared_ptr<void> owner;
      std::vector<std::uint64_t> sent_starts, received_starts;
    };
    const auto held = std::make_shared<Held>(std::move(exchange), std::move(owner));
    const auto side = [](const std::byte* data, std::vector<std::uint64_t>& bytes, std::vector<std::uint64_t>& starts) {
      std::exclusive_scan(bytes.begin(), bytes.end(), std::back_inserter(starts), std::uint64_t{0});
      return ucc_coll_buffer_info_v_t{const_cast<std::byte*>(data), bytes.data(), starts.data(), UCC_DT_UINT8,
                                      UCC_MEMORY_TYPE_HOST};
    };
    ucc_coll_args_t args{.mask = UCC_COLL_ARGS_FIELD_FLAGS, .coll_type = UCC_COLL_TYPE_ALLTOALLV};
    args.flags = UCC_COLL_ARGS_FLAG_COUNT_64BIT | UCC_COLL_ARGS_FLAG_DISPLACEMENTS_64BIT;
    args.src.info_v = side(held->exchange.sent, held->exchange.sent_bytes, held->sent_starts);
    args.dst.info_v = side(held->exchange.received, held->exchange.received_bytes, held->received_starts);
    return start({args, held});
  }

  std::vector<std::string> gather(const std::string& own) override {
    const auto buffer = std::make_shared<std::string>(own.size() * options_.size, '\0');
    buffer->replace(own.size() * options_.rank, own.size(), own);
    wait(start(
        {in_place(UCC_COLL_TYPE_ALLGATHER, std::as_writable_bytes(std::span(*buffer))), buffer, gather_grace_seconds}));
    std::vector<std::string> all(options_.size);
    for (std::size_t rank = 0; rank < all.size(); ++rank) all[rank] = buffer->substr(rank * own.size(), own.size());
    return all;
  }

  void wait(Ticket ticket) override {
    std::unique_lock lock(mutex_);
    awaited_ = ticket;
    const auto finished = [&] { return started_ - queue_.size() >= ticket; };
    is_awaited_ = true;
    changed_.wait(lock, [&] { return finished() || failure_; });
    is_awaited_ = false;
    if (!finished()) std::rethrow_exception(failure_);
  }

 private:
  struct Operation {
    ucc_coll_args_t args;
    std::shared_ptr<void> owner;
    /// The operation goes on for this long after a stop.
    double grace_seconds = 0;
  };

  /// Without an exchange of its own, a context watches its peers for failure and needs none of them to close.
  void open_context() {
    ucc_context_config_h config = nullptr;
    check(ucc_context_config_read(library(), nullptr, &config), "read its UCC_ variables");
    // UCC garbles an empty list.
    const std::string devices = options_.devices.empty() ? "none" : options_.devices;
    ucc_status_t status = ucc_context_config_modify(config, nullptr, "NET_DEVICES", devices.c_str());
    // Each sum is made on one rank and then copied. The default for small sizes adds in another order on each rank.
    if (status == UCC_OK) status = ucc_context_config_modify(config, "tl/ucp", "TUNE", "allreduce:@sra_knomial");
    const ucc_context_params_t params{};
    if (status == UCC_OK) status = ucc_context_create(library(), &params, config, &context_);
    ucc_context_config_release(config);
    check(status, "make a context (check the UCC_ and UCX_ variables)");
  }

  void open_team() {
    ucc_team_params_t params{.ep_map = {.type = UCC_EP_MAP_FULL}};
    params.mask =
        UCC_TEAM_PARAM_FIELD_EP | UCC_TEAM_PARAM_FIELD_EP_RANGE | UCC_TEAM_PARAM_FIELD_OOB | UCC_TEAM_PARAM_FIELD_ID;
    params.ep = options_.rank;
    params.ep_range = UCC_COLLECTIVE_EP_RANGE_CONTIG;
    params.id = 1;
    params.oob = {exchange,
                  [](void*) { return UCC_OK; },
                  [](void*) { return UCC_OK; },
                  this,
                  static_cast<std::uint32_t>(options_.size),
                  static_cast<std::uint32_t>(options_.rank)};
    check(ucc_team_create_post(&context_, 1, &params, &team_), "form a group");
    const ucc_status_t status = poll({}, 0, [&] { return ucc_team_create_test(team_); });
    if (failure_) std::rethrow_exception(failure_);
    check<PeerError>(status, "form a group");
  }

  static ucc_status_t exchange(void* own, void* all, std::size_t size, void* self, void** request) {
    auto* group = static_cast<UccGroup*>(self);
    *request = self;
    try {
      const std::string joined =
          fmt::format("{}", fmt::join(group->options_.exchange({static_cast<const char*>(own), size}), ""));
      ensure(joined.size() == size * group->options_.size, "all ranks send as much");
      std::ranges::copy(joined, static_cast<char*>(all));
      return UCC_OK;
    } catch (...) {
      group->failure_ = std::current_exception();
      return UCC_ERR_NO_MESSAGE;
    }
  }

  /// Polls `test` until it ends. It has a deadline of its own, because after UCC's a small sum can report success
  /// without having added anything.
  ucc_status_t poll(const std::stop_token& closing, double grace, const std::function<ucc_status_t()>& test) {
    const double deadline = steady_seconds() + options_.deadline_seconds;
    double halt_at = std::numeric_limits<double>::infinity();
    Backoff backoff;
    BlockWatch watch(options_);
    for (;;) {
      const double now = steady_seconds();
      if (options_.stop.stop_requested()) halt_at = std::min(halt_at, now + grace);
      if (closing.stop_requested() || now >= halt_at) throw Halted();
      if (now > deadline) throw PeerError("the other ranks did not answer within {} s", options_.deadline_seconds);
      if (const ucc_status_t status = ucc_context_progress(context_); status != UCC_OK) return status;
      if (const ucc_status_t status = test(); status != UCC_INPROGRESS) return status;
      if (is_awaited_) watch.look();
      backoff.polled(now);
    }
  }

  Ticket start(Operation operation) {
    if (operation.args.coll_type != UCC_COLL_TYPE_ALLTOALLV && operation.args.dst.info.count == 0) return started_;
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(operation));
    changed_.notify_all();
    return ++started_;
  }

  void run(const std::stop_token& closing) {
    std::deque<ucc_coll_req_h> posted;
    std::unique_lock lock(mutex_);
    try {
      while (changed_.wait(lock, closing, [&] { return !queue_.empty(); })) {
        while (posted.size() < std::min(queue_.size(), pieces_in_flight)) {
          ucc_coll_args_t& args = queue_[posted.size()].args;
          check(ucc_collective_init(&args, &posted.emplace_back(), team_), "prepare an operation");
          check<PeerError>(ucc_collective_post(posted.back()), "reach the other ranks");
        }
        const double grace = queue_.front().grace_seconds;
        lock.unlock();
        check<PeerError>(poll(closing, grace, [&] { return ucc_collective_test(posted.front()); }),
                         "reach the other ranks");
        ucc_collective_finalize(posted.front());
        posted.pop_front();
        lock.lock();
        queue_.pop_front();
        if (started_ - queue_.size() == awaited_) changed_.notify_all();
      }
    } catch (...) {
      if (!lock) lock.lock();
      failure_ = std::current_exception();
      changed_.notify_all();
    }
  }

  GroupOptions options_;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  /// These operations have started and not yet finished.
  std::deque<Operation> queue_;
  Ticket started_ = 0, awaited_ = 0;
  std::atomic<bool> is_awaited_ = true;
  std::exception_ptr failure_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Collectives> join_ucc_group(GroupOptions options) {
  return std::make_unique<UccGroup>(std::move(options));
}

}  // namespace troupe
