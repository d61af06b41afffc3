#include <algorithm>
#include <sstream>

#include <troupe/engine/cluster/meeting.hpp>
#include <troupe/engine/config/run_config.hpp>
#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/text_reader.hpp>
#include <troupe/io/net/interfaces.hpp>

namespace troupe {
namespace {

// TLS takes a pre-shared key of at most 256 bytes, and the version becomes part of that.
constexpr std::size_t min_secret_bytes = 32, max_secret_bytes = 200, max_file_bytes = 4096;

std::string read_secret(const RunConfig& config) {
  constexpr std::string_view mend = "Write one with `openssl rand -hex 32 > FILE`, and give each host a copy";
  const std::string& path = config.cluster.secret_file;
  if (path.empty())
    throw InputError("{}: tasks that meet at MASTER_ADDR need a secret in cluster.secret_file. {}", config.source,
                     mend);
  std::istringstream text(read_text(path, max_file_bytes));
  std::string secret, more;
  const bool is_word = text >> secret && !(text >> more) && std::ranges::all_of(secret, [](char c) { return c > ' '; });
  if (!is_word || secret.size() < min_secret_bytes || secret.size() > max_secret_bytes)
    throw InputError("{} must hold one word of {} to {} ASCII characters. {}", path, min_secret_bytes, max_secret_bytes,
                     mend);
  // Messages are laid out by the build, so only processes of one version may meet.
  return secret + " " TROUPE_VERSION;
}

}  // namespace

Invitation agreed_invitation(const RunConfig& config, const SchedulerTask& task) {
  // torchrun's own store has MASTER_PORT.
  const std::int64_t port = config.cluster.port.value_or(task.master_port + 1);
  if (port > UINT16_MAX)
    throw InputError("there is no port after the MASTER_PORT {}. Set cluster.port", task.master_port);
  return {task.job, task.several_hosts ? resolve_host(task.master).value_or("") : "127.0.0.1",
          static_cast<std::uint16_t>(port), read_secret(config), config.cluster.timeout_seconds};
}

}  // namespace troupe
