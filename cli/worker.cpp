#include <climits>
#include <fstream>
#include <thread>

#include <unistd.h>

#include "commands.hpp"
#include <troupe/actors/worker.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/error.hpp>

namespace troupe::cli {
namespace {

/// The launcher keeps stdin open for as long as the worker should live. That reaches it through ssh too, and before it
/// has joined.
Invitation read_from_launcher(bool end_with_stdin) {
  // Not through stdio, whose lock the waiting thread would keep from the flush at exit.
  const auto next = [] {
    char letter = 0;
    return ::read(STDIN_FILENO, &letter, 1) == 1 ? std::optional(letter) : std::nullopt;
  };
  std::string line;
  for (char letter = 0; line.size() < PIPE_BUF && (letter = next().value_or('\n')) != '\n';) line += letter;
  if (end_with_stdin) {
    std::thread([next] {
      while (next()) {
      }
      std::_Exit(1);
    }).detach();
  }
  return Invitation::parse(line, "stdin");
}

int join_with(const Invitation& invitation, const Place& place) {
  return run_worker({place, [&] { return invitation; }});
}

Invitation read_invitation(const fs::path& path) { return Invitation::parse(read_file(path), path.string()); }

/// The one that task 0 of the same job has posted.
Invitation invitation_for(const Task& task, const fs::path& run_folder) {
  const fs::path path = invitation_path(run_folder);
  std::error_code absent;
  // Listing the folder makes NFS look again for a file that it did not find before.
  const fs::directory_iterator listing(run_folder, absent);
  if (std::string text; fs::exists(path, absent) && std::getline(std::ifstream(path), text)) {
    if (Invitation invitation = Invitation::parse(text, path.string()); invitation.job == task.job) return invitation;
  }
  throw PeerError(
      "task 0 has not written {} within cluster.join_seconds. Check what that task printed, and that all hosts share "
      "run.dir",
      path.string());
}

}  // namespace

int worker(const WorkerArguments& arguments) {
  if (arguments.invitation == "-") return join_with(read_from_launcher(arguments.place.rank >= 0), arguments.place);
  if (!arguments.invitation.empty()) return join_with(read_invitation(arguments.invitation), arguments.place);

  const RunConfig config = completed(read_run_file(arguments.file, arguments.overrides));
  if (const std::optional<Task> task = this_task()) {
    const Placement placement = place_on_tasks(config, *task);
    if (task->index == 0) return run_and_report(config, arguments.allow_changes, placement);
    return run_worker({placement.place_of(*task), [&] { return invitation_for(*task, config.run.dir); },
                       config.cluster.join_seconds});
  }
  if (!fs::exists(invitation_path(config.run.dir))) {
    throw InputError(
        "no job of several processes is running in {}. Start one with troupe launch, or run this command through srun "
        "or mpirun",
        config.run.dir);
  }
  return join_with(read_invitation(invitation_path(config.run.dir)), arguments.place);
}

}  // namespace troupe::cli
