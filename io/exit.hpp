#pragma once

#include <functional>

namespace troupe {

/// Ends the process with the status that `main` returns. An exception from `main` goes to stderr, with status 2 for an
/// InputError and else 1.
[[noreturn]] void exit_with(const std::function<int()>& main);

}  // namespace troupe
