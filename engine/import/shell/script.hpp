#pragma once

#include <functional>

#include <troupe/engine/import/shell/expansion.hpp>
#include <troupe/io/files.hpp>

namespace troupe::shell {

/// A command as a script would start it.
struct Invocation {
  /// It is empty if the script ends without the command.
  Strings words;
  fs::path folder;
  /// These sentences say what was taken for granted on the way there.
  Strings assumptions;
};

/// Follows a bash script from `folder` up to the first command that `is_wanted`. It starts no program and writes no
/// file. A program counts as failed where the script branches on it, and its output is `unknown`. Throws InputError.
Invocation follow_script(std::string_view text, const fs::path& path, const fs::path& folder, const Strings& arguments,
                         const std::function<bool(const Strings&)>& is_wanted);

}  // namespace troupe::shell
