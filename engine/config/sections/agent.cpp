#include <troupe/engine/config/declare.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/config/sections/agent.hpp>
#include <troupe/engine/config/sections/locate.hpp>

namespace troupe {

using namespace declare;

std::vector<Key> keys_of(AgentConfig& agent) {
  const Rule text;
  return {
      {"agent.path", &agent.path, nullptr, path(), same,
       "A Python file with the function that plays [an episode](agents.md)."},
      {"agent.module", &agent.module, nullptr, text, same, "A module to import, in place of `agent.path`."},
      {"agent.function", &agent.function, "run", text, same, "The name of that function."},
      {"agent.kwargs", &agent.kwargs, nullptr, Rule{}, same, "Further arguments of the function, as an object."},
      {"agent.interpreter", &agent.interpreter, "python3", Rule{.prepare = locate_program}, may_change,
       "The Python that runs it, 3.9 or later: a name in `PATH`, or a path."},
      {"agent.command", &agent.command, Json::array(), Rule{.or_one = true, .prepare = locate_command}, same,
       "A program that is run once for each episode, in place of a function, and its arguments. No shell reads them."},
      {"agent.max_context_tokens", &agent.max_context_tokens, 16384, from(2), same,
       "The most tokens of one call, with its reply. It shrinks to fit the model's context."},
      {"agent.max_branches", &agent.max_branches, 1024, from(1, 65536), same,
       "A call that would give its episode more branches is refused."},
      {"agent.timeout_seconds", &agent.timeout_seconds, 900.0, positive(1e6), may_change,
       "The time that an episode may spend in the agent. Waiting for the model does not count."},
      {"agent.timeout_score", &agent.timeout_score, nullptr, from(-1e9), same,
       "The score of an episode that passes that deadline. By default it is left out."},
      {"agent.workers", &agent.workers, nullptr, from(1, 1024), may_change,
       "The processes that play episodes at once: by default 8 for a function, and 32 for a program."},
      {"agent.concurrency", &agent.concurrency, 32, from(1, 65536), may_change,
       "The episodes that one process plays at once, for a function that takes `base_url` and `api_key`."},
      {"agent.retries", &agent.retries, 3, from(0, 1000), may_change,
       "Further tries of an episode whose process is lost, or whose agent fails before its first call."},
  };
}

std::vector<Key> keys_of(GatewayConfig& gateway) {
  return {
      {"gateway.host", &gateway.host, "127.0.0.1", Rule{}, may_change,
       "The IP address on which [the gateway](gateway.md) listens. Any but a loopback one needs a certificate."},
      {"gateway.port", &gateway.port, 0, from(0, 65535), may_change, "Its port; 0 takes any that is free."},
      {"gateway.public_host", &gateway.public_host, nullptr, Rule{}, may_change,
       "The name in the URL that agents get. By default it is that address, or this host's name for `0.0.0.0`."},
      {"gateway.certificate", &gateway.certificate, nullptr, path(), may_change,
       "A PEM file with the certificate chain for TLS."},
      {"gateway.private_key", &gateway.private_key, nullptr, path(), may_change, "A PEM file with its private key."},
      {"gateway.max_connections", &gateway.max_connections, 4096, from(1, 1e6), may_change,
       "Further connections get the status 503."},
  };
}

void complete_agent(const RunConfig& config, const Require& require) {
  const AgentConfig& agent = config.agent;
  if (!has_agent(config)) {
    return require(agent.function == "run" && agent.kwargs.text.empty(),
                   "the section agent needs agent.path, agent.module or agent.command");
  }
  require(std::ranges::count(std::array{agent.path.empty(), agent.module.empty(), agent.command.empty()}, false) == 1,
          "set only one of agent.path, agent.module and agent.command");
  require(agent.command.empty() || (agent.function == "run" && agent.kwargs.text.empty()),
          "agent.function and agent.kwargs are for a Python function. Give a program its arguments in agent.command");
  require(!is_supervised_learning(config), "sft samples nothing, so it has no use for an agent. Remove that section");
  require(config.rollout.lengths.empty(), "an agent sets the lengths of its turns itself. Remove rollout.lengths");
}

}  // namespace troupe
