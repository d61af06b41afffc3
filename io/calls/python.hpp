#pragma once

#include <string>
#include <string_view>

#include <troupe/io/calls/process_pool.hpp>
#include <troupe/io/calls/sources.hpp>

namespace troupe {

/// Returns the command and the greeting for a pool of the user's own Python, which needs nothing of Troupe installed.
/// `service` is the source of a module with `start(settings, load)`, as io/calls/python_host.py describes. Its
/// processes import `sources` in place of what those files hold by then. The answer to a request with "describe" has
/// the "sources" that the process has imported.
ProcessPool::Options python_pool(const std::string& interpreter, std::string_view service, const Json& settings,
                                 const Sources& sources = {});

}  // namespace troupe
