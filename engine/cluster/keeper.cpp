#include <fstream>
#include <thread>

#include <troupe/engine/cluster/keeper.hpp>
#include <troupe/engine/cluster/launcher.hpp>
#include <troupe/engine/cluster/meeting.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/net/tls.hpp>
#include <troupe/io/signals.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {
namespace {

void pause() { std::this_thread::sleep_for(std::chrono::milliseconds(50)); }

/// Returns the invitation that task 0 of the same job has posted.
std::optional<Invitation> posted_invitation(const SchedulerTask& task, const fs::path& run_folder) {
  const fs::path path = invitation_path(run_folder);
  std::error_code absent;
  // Listing the folder makes NFS look again for a file that it did not find before.
  const fs::directory_iterator listing(run_folder, absent);
  if (std::string text; fs::exists(path, absent) && std::getline(std::ifstream(path), text)) {
    if (Invitation invitation = Invitation::parse(text, path.string()); invitation.job == task.job) return invitation;
  }
  return std::nullopt;
}

Invitation await_invitation(const RunConfig& config, const SchedulerTask& task, const Place& place) {
  std::string last_sign;
  for (double since = steady_seconds(); steady_seconds() < since + config.cluster.join_seconds; pause()) {
    if (auto invitation = posted_invitation(task, config.run.dir)) return *std::move(invitation);
    const std::string sign = PreparingSign::read(config.run.dir, task.job);
    if (!sign.empty() && std::exchange(last_sign, sign) != sign) since = steady_seconds();
  }
  throw Error(
      "{} on {} could not join: task 0 has not written {} within cluster.join_seconds. Check what that task printed, "
      "and that all hosts share run.dir",
      place.name(), host_name(), invitation_path(config.run.dir).string());
}

/// Task 0 listens once it has read the model and the data, and its name may not even resolve before it runs.
Invitation await_master(const RunConfig& config, const SchedulerTask& task, const Place& place) {
  for (const double deadline = steady_seconds() + config.cluster.join_seconds;;
       std::this_thread::sleep_for(std::chrono::milliseconds(250))) {
    Invitation invitation = agreed_invitation(config, task);
    try {
      if (invitation.address.empty()) throw PeerError("that name does not resolve");
      tls::connect(invitation.address, invitation.port, invitation.secret, invitation.timeout_seconds / 3);
      return invitation;
    } catch (const PeerError& error) {
      if (steady_seconds() < deadline) continue;
      throw Error(
          "{} on {} could not join {}:{} within cluster.join_seconds: {}. Check what task 0 printed, and that all "
          "hosts have the same cluster.secret_file and version of Troupe",
          place.name(), host_name(), task.master, invitation.port, error.what());
    }
  }
}

/// Waits out a partition. Returns false if the job is over.
bool await_job(const RunConfig& config, const SchedulerTask& task, const Invitation& invitation) {
  for (const double deadline = steady_seconds() + config.cluster.join_seconds;; pause()) {
    try {
      tls::connect(invitation.address, invitation.port, invitation.secret, invitation.timeout_seconds / 3);
      return true;
    } catch (const PeerError& error) {
      const bool is_refused = dynamic_cast<const tls::Refused*>(&error) != nullptr;
      if (!is_refused && steady_seconds() < deadline) continue;
      if (task.master.empty() && !posted_invitation(task, config.run.dir)) return false;
      throw Error("task {} on {} has lost its job at {}:{}: {}", task.index, host_name(), invitation.address,
                  invitation.port, error.what());
    }
  }
}

}  // namespace

int keep_worker(const RunConfig& config, const SchedulerTask& task, const Place& place) {
  Invitation invitation = (task.master.empty() ? await_invitation : await_master)(config, task, place);
  const StopSignals signals;
  const std::vector places{place};

  for (std::int64_t incarnation = 0; await_job(config, task, invitation); ++incarnation) {
    // The signal may have come while there was no child, or one that could not take it yet.
    invitation.signal = StopSignals::received();
    Launcher launcher(config, places, invitation, [](const Place&, const std::string& line) { Terminal().line(line); });
    launcher.start(0, incarnation);
    std::vector<Launcher::End> ended;
    for (bool passed_on = invitation.signal != 0; (ended = launcher.poll([](std::size_t) { return true; })).empty();
         pause()) {
      if (StopSignals::received() != 0 && !std::exchange(passed_on, true)) launcher.signal(StopSignals::received());
    }
    const int status = ended.front().status;
    if (status == 2 && incarnation == 0 && !task.master.empty()) {
      // Kubernetes may have started this task again. By the clock, its workers count as later than any before them.
      incarnation = static_cast<std::int64_t>(unix_seconds() * 1000);
    } else if (status == 0 || status == 2) {
      // It was dismissed, or refused.
      return status;
    }
  }
  // Process 0 has the job's status.
  return 0;
}

}  // namespace troupe
