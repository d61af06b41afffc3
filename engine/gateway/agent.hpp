#pragma once

#include <troupe/io/calls/process_pool.hpp>

namespace troupe {

struct RunConfig;

/// A run's agent, checked and ready for Agents. It holds no process or thread.
struct Agent {
  /// It is unset for a program, which is started for each episode.
  std::optional<ProcessPool::Options> pool;
  std::int64_t episodes_at_once = 1;
  /// This is the agent's code, as it was when the run started.
  Sources sources;
  std::string description;
};

/// Loads a Python function once, in a process of its own, to see how it is called. Throws InputError.
Agent make_agent(const RunConfig& config);

}  // namespace troupe
