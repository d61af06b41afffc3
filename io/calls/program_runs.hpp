#pragma once

#include <list>
#include <mutex>
#include <thread>

#include <troupe/io/calls/call.hpp>
#include <troupe/io/calls/output.hpp>
#include <troupe/io/calls/process_tree.hpp>
#include <troupe/io/clock.hpp>

namespace troupe {

/// Runs a program once for each call, side by side and with all that each run starts. No method blocks.
///
/// A run gets its request on stdin, which then ends. If it exits with 0, its answer is the last line of its stdout, as
/// JSON, or null if that is no JSON. It has failed if it exits otherwise, and is lost if it is killed or stays frozen.
class ProgramRuns {
 public:
  struct Options {
    std::vector<std::string> command;
    double frozen_seconds = 30;
    /// This function runs on the thread of this object.
    std::function<void(CallNotice)> notify;
  };

  explicit ProgramRuns(Options options);

  /// Starts a run. The caller limits the number of runs, and keeps their deadlines: once `abandon` is requested, the
  /// run is killed and gets no result.
  void start(Call call, Variables variables, std::stop_token abandon);

 private:
  struct Run {
    Call call;
    Variables variables;
    std::stop_token abandon;
    std::unique_ptr<ProcessTree> process;
    LastOutput output;
    std::string last_line;
    double moved_at = 0;
  };

  void work(const std::stop_token& stop);
  /// Returns nothing while the run goes on.
  std::optional<CallResult> advance(Run& run);
  void read(Run& run);
  void log(const Run& run, std::string_view line);

  Options options_;
  OutputRation ration_;
  AwakeClock clock_;
  std::mutex mutex_;
  std::list<Run> submitted_;
  // The thread comes last, so that it has ended before any other member does.
  std::jthread thread_;
};

}  // namespace troupe
