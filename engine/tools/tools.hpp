#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <troupe/engine/tools/tool.hpp>
#include <troupe/io/calls/process_pool.hpp>
#include <troupe/io/calls/sources.hpp>

namespace troupe {

struct RunConfig;

/// A run's tools, checked and ready for a Toolbox. It holds no process or thread.
struct Tools {
  /// Where a tool runs. A process of plain Python functions has one call at a time, on its main thread.
  enum class Host : std::uint8_t { plain_python, shared_python, program, own };

  struct Entry {
    Host host = Host::own;
    /// It belongs to an instance for each episode.
    bool stateful = false;
  };

  bool empty() const { return by_name.empty() && stateful.empty(); }

  std::map<std::string, Entry> by_name;
  /// They have OpenAI's form, and the order in which they were given.
  Json schemas = Json::array();
  /// These hosts have an instance for each episode. Some of those may add an observation to the prompt, and one may
  /// answer as the user.
  std::set<Host> stateful, observing;
  std::optional<Host> user;
  /// Each host that has a tool has an entry, except for `own`.
  std::map<Host, ProcessPool::Options> pools;
  std::map<std::string, OwnTool> own;
  /// This is the tools' code, as it was when the run started.
  Sources sources;
};

/// Returns the tools of the run file and those in `own`. Starts Python and the program once each, to ask what they
/// offer. Throws InputError.
Tools make_tools(const RunConfig& config, const std::vector<OwnTool>& own = {});

}  // namespace troupe
