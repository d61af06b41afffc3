#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include <troupe/engine/tools/tool.hpp>
#include <troupe/io/calls/call.hpp>

namespace troupe {

/// Answers the requests that a program of tools would get, with C++ tools. A thread cannot be killed, so one that
/// passes its deadline, or is busy at the end, is left to itself.
class OwnTools {
 public:
  OwnTools(std::map<std::string, OwnTool> tools, std::int64_t workers);

  /// Starts a call, and does not block.
  void call(Call call);

 private:
  struct Shared;

  void work(const std::stop_token& stop);

  std::shared_ptr<Shared> shared_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<Call> waiting_;
  // The threads come last, so that they have ended before any other member does.
  std::vector<std::jthread> workers_;
};

}  // namespace troupe
