#include <climits>
#include <condition_variable>
#include <fstream>
#include <mutex>

#include <unistd.h>

#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>

namespace troupe {
namespace {

constexpr const char* sign_name = "preparing.txt";

}  // namespace

std::string Invitation::text() const {
  return to_text({{"troupe", TROUPE_VERSION},
                  {"job", job},
                  {"address", address},
                  {"port", port},
                  {"secret", secret},
                  {"timeout_seconds", timeout_seconds},
                  {"incarnation", incarnation},
                  {"signal", signal}}) +
         '\n';
}

Invitation Invitation::parse(std::string_view text, std::string_view source) {
  try {
    const Json file = Json::parse(text);
    // Messages are laid out by the build, so all processes of a job must be of one version.
    if (const std::string version = file.at("troupe"); version != TROUPE_VERSION) {
      throw InputError("the job runs Troupe {}, and this is {}. Install the same on every host", version,
                       TROUPE_VERSION);
    }
    return {file.at("job"),         file.at("address"), file.at("port"), file.at("secret"), file.at("timeout_seconds"),
            file.at("incarnation"), file.at("signal")};
  } catch (const Json::exception&) {
    throw InputError("{} is not an invitation. Copy invitation.json from the folder of a job that is running", source);
  }
}

Invitation Invitation::from_file(const fs::path& path) { return parse(read_bounded(path, PIPE_BUF), path.string()); }

Invitation Invitation::from_stdin() {
  // It avoids stdio, which would read ahead.
  std::string line;
  for (char letter = 0; line.size() < PIPE_BUF && ::read(STDIN_FILENO, &letter, 1) == 1 && letter != '\n';)
    line += letter;
  return parse(line, "stdin");
}

fs::path invitation_path(const fs::path& run_folder) { return run_folder / "invitation.json"; }

PreparingSign::PreparingSign(const fs::path& run_folder, std::string job) {
  std::error_code absent;
  if (!fs::is_directory(run_folder / "checkpoints", absent)) return;
  writer_ = std::jthread([path = run_folder / sign_name, job = std::move(job)](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any pause;
    // A write that fails only leaves the others their usual deadline.
    for (std::int64_t beat = 0; !stop.stop_requested(); ++beat) {
      std::ofstream(path) << job << ' ' << beat << '\n';
      pause.wait_for(lock, stop, std::chrono::milliseconds(250), [] { return false; });
    }
    std::error_code ignored;
    fs::remove(path, ignored);
  });
}

std::string PreparingSign::read(const fs::path& run_folder, const std::string& job) {
  std::string text;
  std::getline(std::ifstream(run_folder / sign_name), text);
  return text.starts_with(job + ' ') ? text : "";
}

PostedInvitation::PostedInvitation(const fs::path& run_folder, const Invitation& invitation)
    : path_(invitation_path(run_folder)) {
  write_file(path_, invitation.text(), File::Mode::secret);
}

PostedInvitation::~PostedInvitation() {
  std::error_code ignored;
  fs::remove(path_, ignored);
}

}  // namespace troupe
