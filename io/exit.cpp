#include <cstdio>
#include <cstdlib>

#include <troupe/io/error.hpp>
#include <troupe/io/exit.hpp>
#include <troupe/io/stderr.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {

void exit_with(const std::function<int()>& main) {
  int status = 1;
  try {
    status = main();
  } catch (const std::exception& error) {
    if (dynamic_cast<const InputError*>(&error) != nullptr) status = 2;
    Terminal().line(fmt::format("troupe: {}", error.what()));
    drain_stderr();
  }
  std::fflush(nullptr);
  // This skips the static destructors, since a role that is stuck may still be using what they would destroy.
  std::_Exit(status);
}

}  // namespace troupe
