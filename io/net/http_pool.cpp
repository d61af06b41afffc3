#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include <troupe/io/clock.hpp>
#include <troupe/io/net/http.hpp>
#include <troupe/io/net/http_options.hpp>
#include <troupe/io/net/http_pool.hpp>

namespace troupe {
namespace {

using Kind = CallResult::Kind;

constexpr int tick_milliseconds = 50;
constexpr double longest_pause_seconds = 60;

/// A call keeps its place during a pause, so that a server in trouble gets fewer requests.
struct Transfer {
  Call call;
  /// The handle is null during a pause.
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle{nullptr, curl_easy_cleanup};
  std::string request, answer;
  std::array<char, CURL_ERROR_SIZE> detail{};
  std::int64_t tries = 0;
  /// These times are on a clock that stands still while the process is suspended.
  double next_try = 0, deadline = 0;
};

std::size_t on_bytes(char* data, std::size_t /*always_one*/, std::size_t count, void* context) {
  std::string& answer = *static_cast<std::string*>(context);
  if (answer.size() + count > max_answer_bytes) return CURL_WRITEFUNC_ERROR;
  answer.append(data, count);
  return count;
}

CURLM* open_multi() {
  CURLM* multi = start_libcurl() ? curl_multi_init() : nullptr;
  if (multi == nullptr) throw Error("cannot start libcurl");
  return multi;
}

/// Returns the result of one try. `lost` stands for any failure that another try may mend.
CallResult result_of(const Transfer& transfer, CURLcode code) {
  if (code == CURLE_WRITE_ERROR) return {Kind::failed, {}, fmt::format("an answer of over {} bytes", max_answer_bytes)};
  curl_off_t sent_bytes = 0;
  curl_easy_getinfo(transfer.handle.get(), CURLINFO_SIZE_UPLOAD_T, &sent_bytes);
  // A server that was never reached is down, which says nothing about this call.
  if (code == CURLE_OPERATION_TIMEDOUT && sent_bytes > 0) {
    return {Kind::timed_out, {}, fmt::format("no answer in {} s", transfer.call.seconds)};
  }
  if (code != CURLE_OK) {
    return {Kind::lost, {}, transfer.detail[0] != '\0' ? transfer.detail.data() : curl_easy_strerror(code)};
  }
  long status = 0;
  curl_easy_getinfo(transfer.handle.get(), CURLINFO_RESPONSE_CODE, &status);
  if (status / 100 != 2) {
    return {may_pass(status) ? Kind::lost : Kind::failed,
            {},
            fmt::format("HTTP status {} {}", status, excerpt(transfer.answer))};
  }
  std::optional<Json> answer = parse_answer(transfer.answer);
  if (!answer) return {Kind::failed, {}, "an answer that is not JSON: " + excerpt(transfer.answer)};
  // A score beside an error is only what the server falls back on.
  if (std::string error = error_in(*answer); !error.empty()) return {Kind::lost, {}, "the error " + excerpt(error)};
  return {Kind::answered, std::move(*answer)};
}

}  // namespace

/// The pool's loop. All methods but submit() run on its own thread.
class HttpPool::Loop {
 public:
  explicit Loop(Options options)
      : options_(std::move(options)),
        ca_bundle_(default_ca_bundle()),
        multi_(open_multi(), curl_multi_cleanup),
        // Without the empty Expect header, libcurl waits for permission to send a large body.
        headers_(curl_slist_append(curl_slist_append(nullptr, "Content-Type: application/json"), "Expect:"),
                 curl_slist_free_all),
        thread_([this](const std::stop_token& stop) { run(stop); }) {}

  void submit(Call call) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(call));
    if (waiting_.size() == 1) curl_multi_wakeup(multi_.get());
  }

 private:
  void run(const std::stop_token& stop) {
    const std::stop_callback ring(stop, [this] { curl_multi_wakeup(multi_.get()); });
    while (!stop.stop_requested()) {
      int count = 0;
      curl_multi_perform(multi_.get(), &count);
      while (const CURLMsg* message = curl_multi_info_read(multi_.get(), &count)) {
        conclude(message->easy_handle, message->data.result);
      }
      admit();
      for (Transfer& transfer : transfers_) {
        if (!transfer.handle && transfer.next_try <= clock_.seconds()) send(transfer);
      }
      const double now = clock_.seconds();
      for (auto next = transfers_.begin(); next != transfers_.end();) {
        const Transfer& transfer = *next++;
        if (transfer.handle && now > transfer.deadline) conclude(transfer.handle.get(), CURLE_OPERATION_TIMEDOUT);
      }
      curl_multi_poll(multi_.get(), nullptr, 0, tick_milliseconds, nullptr);
    }
    for (const Transfer& transfer : transfers_) {
      if (transfer.handle) curl_multi_remove_handle(multi_.get(), transfer.handle.get());
    }
  }

  void admit() {
    const std::scoped_lock lock(mutex_);
    for (; !waiting_.empty() && std::ssize(transfers_) < options_.concurrency; waiting_.pop_front()) {
      transfers_.push_back({std::move(waiting_.front())});
    }
  }

  void send(Transfer& transfer) {
    transfer.handle.reset(curl_easy_init());
    CURL* const handle = transfer.handle.get();
    // libcurl gives no handle only if memory is short. The next round tries again.
    if (handle == nullptr) return;
    transfer.request = transfer.call.request();
    transfer.answer.clear();
    transfer.detail = {};
    transfer.deadline = clock_.seconds() + transfer.call.seconds;
    ++transfer.tries;
    set_common_options(handle, options_.url, ca_bundle_, options_.token);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers_.get());
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, transfer.request.c_str());
    curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, transfer.detail.data());
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, &on_bytes);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer.answer);
    curl_multi_add_handle(multi_.get(), handle);
  }

  void conclude(CURL* handle, CURLcode code) {
    const auto transfer = std::ranges::find(transfers_, handle, [](const Transfer& one) { return one.handle.get(); });
    CallResult result = result_of(*transfer, code);
    curl_off_t asked_pause = 0;
    curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &asked_pause);
    curl_multi_remove_handle(multi_.get(), handle);
    transfer->handle.reset();

    const bool is_passing = result.kind == Kind::lost || result.kind == Kind::timed_out;
    if (is_passing && transfer->tries <= options_.retries) {
      const double pause = options_.first_pause_seconds * std::exp2(transfer->tries - 1);
      transfer->next_try =
          clock_.seconds() + std::min(longest_pause_seconds, std::max(pause, static_cast<double>(asked_pause)));
      return notify("retry", result.problem);
    }
    if (result.kind == Kind::timed_out) notify("timeout", result.problem);
    if (is_passing && transfer->tries > 1) {
      result.problem = fmt::format("{} tries failed. At the last: {}", transfer->tries, result.problem);
    }
    transfer->call.done(std::move(result));
    transfers_.erase(transfer);
  }

  void notify(const char* name, const std::string& text) const {
    if (options_.notify) options_.notify({.name = name, .text = text});
  }

  const Options options_;
  const std::string ca_bundle_;
  std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> multi_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_;
  std::list<Transfer> transfers_;
  AwakeClock clock_;
  std::mutex mutex_;
  std::deque<Call> waiting_;
  // The thread comes last, so that it has ended before any other member does.
  std::jthread thread_;
};

HttpPool::HttpPool(Options options) : loop_(std::make_unique<Loop>(std::move(options))) {}

HttpPool::~HttpPool() = default;

void HttpPool::call(Call call) { loop_->submit(std::move(call)); }

}  // namespace troupe
