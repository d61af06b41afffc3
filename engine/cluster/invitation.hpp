#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <thread>

#include <troupe/io/files.hpp>

namespace troupe {

/// All that a process needs to join a job, the secret included. It goes to a process through its stdin or in a file
/// that only the user can read: never in a command line, the environment or a log.
struct Invitation {
  /// This is the scheduler's name for the job, if it has one.
  std::string job;
  std::string address;
  std::uint16_t port = 0;
  std::string secret;
  double timeout_seconds = 0;
  /// This counts the processes that have had the place that this one is started for.
  std::int64_t incarnation = 0;
  /// This is a stop signal that the process's parent has had, and that the process is to pass on.
  int signal = 0;

  /// Returns the invitation as one line of JSON.
  std::string text() const;
  /// Throws InputError if `text` is not valid or comes from another version of Troupe. The error shows nothing of
  /// `text`.
  static Invitation parse(std::string_view text, std::string_view source);
  static Invitation from_file(const fs::path& path);
  /// Reads an invitation from stdin, and no further than its line.
  static Invitation from_stdin();
};

fs::path invitation_path(const fs::path& run_folder);

/// While it lives, it tells a scheduler's other tasks to keep waiting for the invitation: a resume first checks a whole
/// checkpoint, which can take any length of time. It does nothing unless the run folder has checkpoints.
class PreparingSign {
 public:
  PreparingSign(const fs::path& run_folder, std::string job);

  /// Returns a text that keeps changing while that job shows the sign.
  static std::string read(const fs::path& run_folder, const std::string& job);

 private:
  std::jthread writer_;
};

/// Keeps an invitation in the run folder while it lives.
class PostedInvitation {
 public:
  PostedInvitation(const fs::path& run_folder, const Invitation& invitation);
  PostedInvitation(const PostedInvitation&) = delete;
  PostedInvitation& operator=(const PostedInvitation&) = delete;
  ~PostedInvitation();

 private:
  fs::path path_;
};

}  // namespace troupe
