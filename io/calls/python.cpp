#include <troupe/io/calls/python.hpp>

namespace troupe {
namespace {

constexpr std::string_view host_source =
#include <embedded/python_host.py.inc>
    ;

// With -c the current folder comes first in the path, where a user's file could hide a standard module.
constexpr const char* bootstrap =
    "import sys; sys.path[:] = filter(None, sys.path); import json; greeting = json.loads(sys.stdin.readline()); "
    "sys.version_info < (3, 9) and sys.exit('Python 3.9 or later is needed'); "
    "host = {'__name__': 'python_host'}; exec(compile(greeting['host'], '<troupe>', 'exec'), host); "
    "host['main'](greeting)";

}  // namespace

ProcessPool::Options python_pool(const std::string& interpreter, std::string_view service, const Json& settings,
                                 const Sources& sources) {
  const Json greeting{{"host", host_source}, {"service", service}, {"settings", settings}, {"sources", sources}};
  // The text is ASCII, since the bootstrap reads it in the locale's encoding.
  return {.command = {interpreter, "-u", "-c", bootstrap},
          .greeting = greeting.dump(-1, ' ', true, Json::error_handler_t::replace)};
}

}  // namespace troupe
