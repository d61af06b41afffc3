// This file holds UCX's settings, and finds the transports that they give a process.
#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sstream>

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <ucp/api/ucp.h>

extern "C" {
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
}

#include <troupe/io/glob.hpp>
#include <troupe/io/net/tls.hpp>
#include <troupe/io/net/ucx.hpp>
#include <troupe/io/net/ucx_calls.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe::ucx {
namespace {

/// UCX logs to stdout, which is for results.
ucs_log_func_rc_t log_to_stderr(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                                const char* format, va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL || level > UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 1024> buffer{};
  std::vsnprintf(buffer.data(), buffer.size(), format, arguments);
  const std::string_view text = buffer.data();
  // The last of these messages is about a caller that has hung up, as one of two does when they call each other at
  // once.
  constexpr std::array expected{"unused environment variable", "(set UCX_WARN_UNUSED", "network device 'none'",
                                "connection establishment for socket fd"};
  if (std::ranges::none_of(expected, [&](const char* words) { return text.find(words) != text.npos; })) {
    Terminal().line(fmt::format("UCX: {}", text));
  }
  return UCS_LOG_FUNC_RC_STOP;
}

/// libibverbs looks for the list of its providers where it was built. An installation has them beside UCX.
void name_installed_providers() {
  Dl_info ucx{};
  if (::dladdr(::dlsym(RTLD_DEFAULT, "ucp_init_version"), &ucx) == 0) return;
  std::vector<std::string> names;
  for (const fs::path& file : glob(fs::path(ucx.dli_fname).parent_path() / "lib*-rdmav*.so")) {
    const std::string name = file.filename();
    names.push_back(name.substr(3, name.rfind("-rdmav") - 3));
  }
  if (!names.empty()) ::setenv("RDMAV_DRIVERS", fmt::format("{}", fmt::join(names, ":")).c_str(), /*replace=*/0);
}

/// Sets UCX's defaults through the environment, since nothing else reaches the context that UCC makes. Each variable is
/// unused on some transport, which is why the warning about such variables is not shown.
void set_defaults() {
  ucs_log_push_handler(log_to_stderr);
  name_installed_providers();
  // Without this, a link that watches for its peer's failure silently takes TCP in place of shared memory.
  ::setenv("UCX_MM_ERROR_HANDLING", "y", /*replace=*/0);
  // Between GPUs without NVLink, UCX would otherwise stand in for a read with messages of 8 KiB.
  ::setenv("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on", /*replace=*/0);
  // TCP is twice as fast as with the default of 8 KiB. Both ends must have the same segment size.
  if (std::getenv("UCX_TCP_TX_SEG_SIZE") == nullptr && std::getenv("UCX_TCP_RX_SEG_SIZE") == nullptr) {
    for (const char* name : {"UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"}) ::setenv(name, "256k", /*replace=*/0);
  }
}

const std::string& own_secret() {
  static const std::string secret = tls::make_secret();
  return secret;
}

/// The port of an RDMA adapter is written as in mlx5_0:1.
bool may_have_tcp(const std::string& devices) {
  std::istringstream list(devices);
  for (std::string name; std::getline(list, name, ',');) {
    if (name.starts_with('^') || name.find(':') == std::string::npos) return true;
  }
  return false;
}

}  // namespace

Context::Context(std::string devices, const std::string& secret)
    : admission_(secret.empty() ? own_secret() : secret),
      devices_(std::move(devices)),
      has_tags_(may_have_tcp(devices_)) {
  static std::once_flag once;
  std::call_once(once, set_defaults);
  ucp_config_t* raw = nullptr;
  check(ucp_config_read(nullptr, nullptr, &raw), "read its UCX_ variables");
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(raw, &ucp_config_release);
  check(ucp_config_modify(raw, "NET_DEVICES", devices_.c_str()), "select its devices");
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  if (has_tags_) params.features |= UCP_FEATURE_TAG;
  params.mt_workers_shared = 1;
  if (const ucs_status_t status = ucp_init(&params, raw, &handle_); status != UCS_OK) {
    throw InputError("UCX could not start: {}. Check UCX_TLS and UCX_NET_DEVICES", ucs_status_string(status));
  }
  for (const std::string& name : transports()) {
    has_tcp_ = has_tcp_ || name.starts_with("tcp/");
    // srd is the transport of AWS's EFA.
    can_wake_ = can_wake_ && !name.starts_with("srd/");
  }
}

Context::~Context() { ucp_cleanup(handle_); }

std::vector<std::string> Context::transports() const {
  // UCX lists the transports only in its report, each as the last word of a line about a resource.
  std::string report(1 << 18, '\0');
  if (std::FILE* stream = ::fmemopen(report.data(), report.size(), "w")) {
    ucp_context_print_info(handle_, stream);
    std::fclose(stream);
  }
  std::vector<std::string> names;
  std::istringstream lines(report.substr(0, report.find('\0')));
  for (std::string line; std::getline(lines, line);) {
    if (line.find(" resource ") != std::string::npos) names.push_back(line.substr(line.rfind(' ') + 1));
  }
  return names;
}

bool Context::moves(MemoryType type) const {
  ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  check(ucp_context_query(handle_, &attributes), "list its kinds of memory");
  return (attributes.memory_types >> native(type) & 1) != 0;
}

std::string version() { return ucp_get_version_string(); }

void release_hangup_signal() {
  static std::once_flag once;
  std::call_once(once, ucs_debug_disable_signal, SIGHUP);
}

}  // namespace troupe::ucx
