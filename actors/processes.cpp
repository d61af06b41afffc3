#include <csignal>
#include <cstdio>
#include <thread>

#include <sys/prctl.h>
#include <unistd.h>

#include <troupe/actors/processes.hpp>
#include <troupe/actors/worker.hpp>
#include <troupe/engine/cluster/launcher.hpp>
#include <troupe/io/exit.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe {
namespace {

/// The launcher keeps stdin open for as long as the worker should live. That reaches it through ssh too, and before it
/// has joined.
void end_with_stdin() {
  // This also ends a process that is frozen when its ssh session ends.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::thread([] {
    for (char letter = 0; ::read(STDIN_FILENO, &letter, 1) == 1;) {
    }
    std::_Exit(1);
  }).detach();
}

}  // namespace

Processes::Processes(int argc, const char* const* argv, LossFunction loss)
    : Processes(argc, argv, std::vector<Role>(), std::move(loss)) {}

Processes::Processes(int argc, const char* const* argv, std::vector<Role> roles, LossFunction loss)
    : roles_(std::move(roles)), loss_(std::move(loss)) {
  ucx::release_hangup_signal();
  const std::optional<Place> place = launched_place({argv, argv + argc});
  if (!place) return;
  exit_with([&] {
    const Invitation invitation = Invitation::from_stdin();
    end_with_stdin();
    return run_worker(*place, invitation, loss_, roles_);
  });
}

}  // namespace troupe
