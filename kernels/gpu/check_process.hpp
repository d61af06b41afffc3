#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <c10/core/Device.h>

#include <troupe/io/subprocess.hpp>

namespace troupe::gpu {

/// This path names the running program, even after a build has replaced its file.
inline constexpr const char* own_program = "/proc/self/exe";

/// A checking process is this program again, with this argument, a GPU's index, and the names of the checks. It answers
/// each with a line that has this word, the name, and a reason if the check fails.
inline constexpr std::string_view check_argument = "--troupe-self-check";

/// Runs checks in a child process, where a fault or a hang does no harm to the run. The first check is always `device`,
/// which uses LibTorch alone. The child ends at the first failure.
class CheckProcess {
 public:
  /// The child reads `input` from its stdin.
  CheckProcess(std::size_t gpu, const std::vector<std::string>& checks, std::string_view input = "");

  /// Waits for the next answer, which is to be that of `check`. Returns why it has failed, or nothing.
  std::optional<std::string> failure_of(std::string_view check, double seconds);

 private:
  Subprocess process_;
  std::deque<std::string> lines_;
  std::string last_words_;
};

/// These are the two ends of why_not_shared(), which run as the checks `lend` and `read`. Both throw if they fail.
void lend_to_another_process(c10::Device device, const std::string& network_devices);
void read_from_another_process(c10::Device device, const std::string& offer_bytes);

}  // namespace troupe::gpu
