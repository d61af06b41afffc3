#include <troupe/engine/config/run_config.hpp>
#include <troupe/engine/tools/tools.hpp>
#include <troupe/io/calls/python.hpp>
#include <troupe/io/error.hpp>

namespace troupe {
namespace {

using Host = Tools::Host;

constexpr std::string_view python_service =
#include <embedded/python_tools.py.inc>
    ;

constexpr std::string_view python_schemas =
#include <embedded/tool_schemas.py.inc>
    ;

/// A bare function is wrapped as OpenAI's form has it. Returns its name.
std::string add(Tools& tools, Json schema, Tools::Entry entry) {
  if (!schema.contains("function")) schema = {{"type", "function"}, {"function", std::move(schema)}};
  const Json& function = schema.at("function");
  if (!function.contains("name") || !function.at("name").is_string()) {
    throw InputError(R"(a tool has the schema {}. Give it a "name")", excerpt(to_text(function)));
  }
  std::string name = function.at("name");
  if (!tools.by_name.emplace(name, entry).second) throw InputError("two tools are named {}. Rename one", to_text(name));
  if (entry.stateful) tools.stateful.insert(entry.host);
  tools.schemas.push_back(std::move(schema));
  return name;
}

Json describe(const ProcessPool::Options& options, std::string_view what, double seconds) {
  CallResult result = call_once(options, R"({"describe": true})", seconds);
  if (result.kind != CallResult::Kind::answered)
    throw InputError("the tools of {} do not load:\n{}", what, result.problem);
  const bool speaks = result.answer.value("observes", Json()) == true || result.answer.value("user", Json()) == true;
  if (const Json listed = result.answer.value("tools", Json()); !listed.is_array() || (listed.empty() && !speaks)) {
    throw InputError(R"({} described its tools as {}. Give a list of schemas as "tools")", what,
                     excerpt(to_text(result.answer)));
  }
  return std::move(result.answer);
}

/// Notes what a host's instances say beside their tools' outputs. Returns whether they say anything.
bool add_speech(Tools& tools, Host host, const Json& description) {
  const bool observes = description.value("observes", Json()) == true,
             is_user = description.value("user", Json()) == true;
  if (is_user && tools.user) throw InputError("both tools.user_method and tools.command answer as the user. Keep one");
  if (observes) tools.observing.insert(host);
  if (is_user) tools.user = host;
  if (observes || is_user) tools.stateful.insert(host);
  return observes || is_user;
}

void add_python(Tools& tools, const RunConfig& config) {
  const ToolsConfig& settings = config.tools;
  if (std::error_code unknown; !settings.path.empty() && !fs::is_regular_file(settings.path, unknown)) {
    throw InputError("tools.path: there is no file {}. Check the path", settings.path);
  }
  const Json service_settings{{"path", settings.path},
                              {"module", settings.module},
                              {"schemas", python_schemas},
                              {"functions", parse_json(settings.functions.text, "tools.functions")},
                              {"folder", fs::absolute(config.source).parent_path().string()},
                              {"user_method", settings.user_method},
                              {"max_output", settings.max_output_bytes}};
  const std::string what =
      fmt::format("{}{} in {} (tools.interpreter)", settings.path, settings.module, settings.interpreter);
  const Json answer =
      describe(python_pool(settings.interpreter, python_service, service_settings), what, settings.timeout_seconds);
  tools.sources = answer.at("sources").get<Sources>();
  const ProcessPool::Options options =
      python_pool(settings.interpreter, python_service, service_settings, tools.sources);
  if (add_speech(tools, Host::shared_python, answer))
    (tools.pools[Host::shared_python] = options).calls_per_process = settings.concurrency;
  for (const Json& tool : answer.at("tools")) {
    const Host host = tool.at("kind") == "plain" ? Host::plain_python : Host::shared_python;
    add(tools, tool.at("schema"), {host, tool.at("kind") == "stateful"});
    (tools.pools[host] = options).calls_per_process = host == Host::plain_python ? 1 : settings.concurrency;
  }
}

void add_program(Tools& tools, const ToolsConfig& settings) {
  ProcessPool::Options& options = tools.pools[Host::program] = {settings.command};
  const Json answer = describe(options, "tools.command", settings.timeout_seconds);
  options.unchanged = sources_of_command(settings.command);
  tools.sources.insert(options.unchanged.begin(), options.unchanged.end());
  if (answer.value("concurrent", Json()) == true) options.calls_per_process = settings.concurrency;
  const bool is_stateful = add_speech(tools, Host::program, answer) || answer.value("stateful", Json()) == true;
  for (const Json& schema : answer.at("tools")) add(tools, schema, {Host::program, is_stateful});
}

}  // namespace

Tools make_tools(const RunConfig& config, const std::vector<OwnTool>& own) {
  Tools tools;
  try {
    if (!config.tools.functions.text.empty()) add_python(tools, config);
    if (!config.tools.command.empty()) add_program(tools, config.tools);
    for (const OwnTool& tool : own) {
      if (!tool.function && !tool.factory) throw InputError("the tool {} has no function", excerpt(tool.schema));
      tools.own[add(tools, parse_json_object(tool.schema, "a tool's schema"), {Host::own, !tool.function})] = tool;
    }
  } catch (const InputError& error) {
    throw InputError("{}: {}", config.source, error.what());
  }
  for (auto& [host, options] : tools.pools) {
    options.processes = config.tools.workers;
    options.retries = config.tools.retries;
    options.frozen_seconds = config.cluster.timeout_seconds;
  }
  return tools;
}

}  // namespace troupe
