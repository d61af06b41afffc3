#pragma once

#include <memory>
#include <string>

#include <troupe/io/calls/call.hpp>

namespace troupe {

/// Posts each call to one URL, many at a time, and reads its answer as JSON. No method blocks, and any thread may call
/// it.
///
/// A call is tried again, after a pause that doubles or that Retry-After names, if the server cannot be reached, does
/// not answer in time, or gives status 408, 429 or 5xx. No redirect is followed.
class HttpPool {
 public:
  struct Options {
    std::string url;
    /// The token is sent as a bearer token, unless it is empty.
    std::string token;
    std::int64_t concurrency = 1, retries = 0;
    double first_pause_seconds = 0.5;
    /// This function runs on the pool's thread.
    std::function<void(CallNotice)> notify;
  };

  explicit HttpPool(Options options);
  HttpPool(const HttpPool&) = delete;
  HttpPool& operator=(const HttpPool&) = delete;
  /// Does not wait for the calls.
  ~HttpPool();

  /// Queues a call. The caller has to limit how many calls wait.
  void call(Call call);

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace troupe
