#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include <troupe/io/calls/call.hpp>
#include <troupe/io/calls/sources.hpp>

namespace troupe {

/// Processes of one program that answer calls, as a line of JSON each way. No method blocks, and any thread may call
/// it.
///
/// A request gets the members `id` and `timeout_seconds`. Its answer is an object with that `id`. One with an `error`
/// has failed, and one with `"timed_out": true` was given up by the process itself. Other lines are output.
///
/// One process starts at once, and more while calls have to wait. One that passes a call's deadline is killed. If one
/// dies or freezes, its calls go to another.
class ProcessPool {
 public:
  struct Options {
    std::vector<std::string> command;
    /// Each process has to answer this request first, unless it is empty. If the greeting fails, so do all calls.
    std::string greeting;
    std::int64_t processes = 1, calls_per_process = 1;
    /// A call whose process is lost gets this many further tries, and so does the start of a process.
    std::int64_t retries = 0;
    /// Whether an answer with an error gets `retries` further tries, each after a pause.
    bool retries_errors = false;
    /// A process has `start_seconds` to answer the greeting, and `frozen_seconds` to go on after it was stopped.
    double start_seconds = 300, frozen_seconds = 30;
    /// This function runs on the pool's thread. Output is thinned out where there is a flood of it.
    std::function<void(CallNotice)> notify;
    /// These files of the program must still have this text when a process starts.
    Sources unchanged;
  };

  /// A session keeps its calls in one process, in their order. They are never tried again, and once that process is
  /// gone, all are lost.
  struct Session;

  explicit ProcessPool(Options options);
  ProcessPool(const ProcessPool&) = delete;
  ProcessPool& operator=(const ProcessPool&) = delete;
  /// Kills the processes without waiting for their calls. Idle ones get a second to end by themselves.
  ~ProcessPool();

  /// Queues a call. The caller has to limit how many calls wait.
  void call(Call call, std::shared_ptr<Session> session = nullptr);
  /// Makes a call that is never tried again, and so is lost with its process. With `alone`, it has that process to
  /// itself. Once `abandon` is requested it gets no result, and its process is killed as soon as that costs no other
  /// call.
  void attempt(Call call, bool alone, std::stop_token abandon);
  /// Returns a new session. With `alone`, its process has no other call while it has one of the session's.
  static std::shared_ptr<Session> new_session(bool alone = false);

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

/// Starts a process for one call, and waits for the result.
CallResult call_once(ProcessPool::Options options, std::string request, double seconds);

}  // namespace troupe
