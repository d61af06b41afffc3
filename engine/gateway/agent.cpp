#include <fmt/ranges.h>

#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/gateway/agent.hpp>
#include <troupe/engine/gateway/gateway.hpp>
#include <troupe/io/calls/process_tree.hpp>
#include <troupe/io/calls/python.hpp>

namespace troupe {
namespace {

constexpr std::int64_t default_function_workers = 8, default_program_workers = 32;
// Frameworks for agents take long to import.
constexpr double loading_seconds = 300;

constexpr std::string_view python_service =
#include <embedded/python_agent.py.inc>
    ;

Agent python_agent(const RunConfig& config) {
  const AgentConfig& settings = config.agent;
  if (std::error_code unknown; !settings.path.empty() && !fs::is_regular_file(settings.path, unknown))
    throw InputError("agent.path: there is no file {}. Check the path", settings.path);
  const Json service{{"path", settings.path},
                     {"module", settings.module},
                     {"function", settings.function},
                     {"kwargs", settings.kwargs.text},
                     {"folder", fs::absolute(config.source).parent_path().string()}};
  const std::string name = fmt::format("{} of {}{}", settings.function, settings.path, settings.module);
  const CallResult result =
      call_once(python_pool(settings.interpreter, python_service, service), R"({"describe": true})", loading_seconds);
  if (result.kind != CallResult::Kind::answered)
    throw InputError("the agent {} does not load in {} (agent.interpreter):\n{}", name, settings.interpreter,
                     result.problem);

  const auto sources = result.answer.at("sources").get<Sources>();
  const std::int64_t workers = settings.workers.value_or(default_function_workers);
  ProcessPool::Options pool = python_pool(settings.interpreter, python_service, service, sources);
  pool.calls_per_process = result.answer.at("shares_process") == true ? settings.concurrency : 1;
  // The spare ones start only while others retire, or hold the episodes of samplers that were lost.
  pool.processes = (2 + config.rollout.workers) * workers;
  pool.retries = settings.retries;
  pool.frozen_seconds = config.cluster.timeout_seconds;
  return {pool, workers * pool.calls_per_process, sources, name};
}

Agent program_agent(const AgentConfig& settings) {
  try {
    find_program(settings.command.front());
  } catch (const InputError& error) {
    throw InputError(R"(agent.command: {}. Arguments go in a list, as in ["python3", "agent.py"])", error.what());
  }
  return {std::nullopt, settings.workers.value_or(default_program_workers), sources_of_command(settings.command),
          fmt::format("the program {}", fmt::join(settings.command, " "))};
}

}  // namespace

Agent make_agent(const RunConfig& config) {
  try {
    Gateway::check(config.gateway);
  } catch (const InputError& error) {
    throw InputError("{}: gateway: {}", config.source, error.what());
  }
  try {
    return config.agent.command.empty() ? python_agent(config) : program_agent(config.agent);
  } catch (const InputError& error) {
    throw InputError("{}: {}", config.source, error.what());
  }
}

}  // namespace troupe
