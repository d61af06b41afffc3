#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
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

template <class Failure = Error>
void check(ucc_status_t status, std::string_view action) {
  if (status != UCC_OK) throw Failure("UCC could not {}: {}", action, ucc_status_string(status));
}

/// One for the process, and never closed: opening or closing another would reset tables that running groups use.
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
    while (ucc_team_destroy(team_) == UCC_INPROGRESS) ucc_context_progress(context_);
    ucc_context_destroy(context_);
  }

  void start_sum(std::span<float> values, std::shared_ptr<void> owner) override {
    for (std::size_t first = 0; first < values.size(); first += piece_values) {
      ucc_coll_args_t args{.coll_type = UCC_COLL_TYPE_ALLREDUCE};
      args.mask = UCC_COLL_ARGS_FIELD_FLAGS;
      args.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
      args.op = UCC_OP_SUM;
      args.src.info = args.dst.info = {&values[first], std::min(piece_values, values.size() - first), UCC_DT_FLOAT32,
                                       UCC_MEMORY_TYPE_HOST};
      start(args, owner);
    }
  }

  std::vector<std::string> gather(const std::string& own) override {
    const auto buffer = std::make_shared<std::string>(own.size() * options_.size, '\0');
    buffer->append(own);
    ucc_coll_args_t args{.coll_type = UCC_COLL_TYPE_ALLGATHER};
    args.dst.info = {buffer->data(), own.size() * options_.size, UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    args.src.info = {buffer->data() + args.dst.info.count, own.size(), UCC_DT_UINT8, UCC_MEMORY_TYPE_HOST};
    start(args, buffer);
    wait();
    std::vector<std::string> all(options_.size);
    for (std::size_t rank = 0; rank < all.size(); ++rank) all[rank] = buffer->substr(rank * own.size(), own.size());
    return all;
  }

  void wait() override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return queue_.empty() || failure_; });
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Operation {
    ucc_coll_args_t args;
    std::shared_ptr<void> owner;
  };

  /// Without an exchange of its own, a context watches its peers for failure and needs none of them to close.
  void open_context() {
    ucc_context_config_h config = nullptr;
    check(ucc_context_config_read(library(), nullptr, &config), "read its UCC_ variables");
    ucc_status_t status = ucc_context_config_modify(config, nullptr, "NET_DEVICES", options_.devices.c_str());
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
    const ucc_status_t status = poll({}, [&] { return ucc_team_create_test(team_); });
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

  /// With a deadline of its own: after UCC's, a small sum can report success without having added anything.
  ucc_status_t poll(const std::stop_token& closing, const std::function<ucc_status_t()>& test) {
    const double deadline = steady_seconds() + options_.deadline_seconds;
    Backoff backoff;
    for (;;) {
      if (closing.stop_requested() || options_.stop.stop_requested()) throw Halted();
      const double now = steady_seconds();
      if (now > deadline) throw PeerError("the other ranks did not answer within {} s", options_.deadline_seconds);
      if (const ucc_status_t status = ucc_context_progress(context_); status != UCC_OK) return status;
      if (const ucc_status_t status = test(); status != UCC_INPROGRESS) return status;
      backoff.polled(now);
    }
  }

  void start(const ucc_coll_args_t& args, std::shared_ptr<void> owner) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back({args, std::move(owner)});
    changed_.notify_all();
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
        lock.unlock();
        check<PeerError>(poll(closing, [&] { return ucc_collective_test(posted.front()); }), "reach the other ranks");
        ucc_collective_finalize(posted.front());
        posted.pop_front();
        lock.lock();
        queue_.pop_front();
        if (queue_.empty()) changed_.notify_all();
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
  /// Started and not yet finished.
  std::deque<Operation> queue_;
  std::exception_ptr failure_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<Collectives> join_ucc_group(GroupOptions options) {
  return std::make_unique<UccGroup>(std::move(options));
}

}  // namespace troupe
