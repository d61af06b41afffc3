#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <utility>

#include <poll.h>
#include <ucp/api/ucp.h>
extern "C" {
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>
}

#include <troupe/io/clock.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/net/ucx.hpp>

namespace troupe::ucx {
namespace {

void check(ucs_status_t status, std::string_view action) {
  if (status != UCS_OK) throw Error("UCX could not {}: {}", action, ucs_status_string(status));
}

/// UCX logs to stdout, which is for results.
ucs_log_func_rc_t log_to_stderr(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                                ucs_log_level_t level, const ucs_log_component_config_t* /*component*/,
                                const char* format, va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL || level > UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 1024> text{};
  std::vsnprintf(text.data(), text.size(), format, arguments);
  std::fprintf(stderr, "UCX: %s\n", text.data());
  return UCS_LOG_FUNC_RC_STOP;
}

}  // namespace

Context::Context() {
  static std::once_flag once;
  std::call_once(once, ucs_log_push_handler, log_to_stderr);
  ucp_config_t* raw = nullptr;
  check(ucp_config_read(nullptr, nullptr, &raw), "read its UCX_ variables");
  const std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)> config(raw, &ucp_config_release);
  if (std::getenv("UCX_NET_DEVICES") == nullptr) check(ucp_config_modify(raw, "NET_DEVICES", "lo"), "select loopback");
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  if (const ucs_status_t status = ucp_init(&params, raw, &handle_); status != UCS_OK) {
    throw InputError("UCX could not start: {}. Check UCX_TLS and UCX_NET_DEVICES", ucs_status_string(status));
  }
}

Context::~Context() { ucp_cleanup(handle_); }

Region::Region(std::shared_ptr<Context> context, std::span<std::byte> memory) : context_(std::move(context)) {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  params.address = memory.data();
  params.length = memory.size();
  check(ucp_mem_map(context_->handle(), &params, &handle_), "register memory (check ulimit -l)");
  void* packed = nullptr;
  std::size_t size = 0;
  // Its successor, ucp_memh_pack, aborts when asked for a remote key.
  const ucs_status_t status = ucp_rkey_pack(context_->handle(), handle_, &packed, &size);
  if (status != UCS_OK) ucp_mem_unmap(context_->handle(), handle_);
  check(status, "pack a memory key");
  key_.assign(static_cast<const char*>(packed), size);
  ucp_rkey_buffer_release(packed);
}

Region::~Region() { ucp_mem_unmap(context_->handle(), handle_); }

Worker::Worker(std::shared_ptr<Context> context) : context_(std::move(context)) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  check(ucp_worker_create(context_->handle(), &params, &handle_), "create a worker");
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  ucs_status_t status = ucp_worker_get_efd(handle_, &events_);
  if (status == UCS_OK) status = ucp_worker_query(handle_, &attributes);
  if (status != UCS_OK) ucp_worker_destroy(handle_);
  check(status, "get a worker's address");
  address_.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(handle_, attributes.address);
}

Worker::~Worker() { ucp_worker_destroy(handle_); }

void Worker::progress(double seconds) {
  if (ucp_worker_progress(handle_) != 0 || ucp_worker_arm(handle_) != UCS_OK) return;
  pollfd events{events_, POLLIN, 0};
  ::poll(&events, 1, static_cast<int>(seconds * 1000));
}

Endpoint::Endpoint(Worker& worker, const std::string& address, std::string peer)
    : worker_(worker), peer_(std::move(peer)), remote_(address != worker.address()) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  // Watching for failure rules out the in-process transport, and a worker cannot outlive itself.
  if (remote_) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = [](void*, ucp_ep_h, ucs_status_t) {};  // the open request reports it
  }
  check(ucp_ep_create(worker.handle_, &params, &handle_), fmt::format("reach {}", peer_));
}

Endpoint::~Endpoint() { close(); }

int Endpoint::finish(void* request, double seconds) {
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  const double deadline = steady_seconds() + seconds;
  ucs_status_t status = UCS_INPROGRESS;
  while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS && steady_seconds() < deadline) {
    worker_.progress(0.01);
  }
  ucp_request_free(request);
  return status == UCS_INPROGRESS ? UCS_ERR_TIMED_OUT : status;
}

void Endpoint::read(const std::string& key, std::uint64_t address, std::span<std::byte> out, double seconds) {
  ensure(handle_ != nullptr, "a failed link is not used again");
  if (!keys_.contains(key)) {
    ucp_rkey_h unpacked = nullptr;
    check(ucp_ep_rkey_unpack(handle_, key.data(), &unpacked), fmt::format("use a memory key of {}", peer_));
    keys_.emplace(key, unpacked);
  }
  const ucp_request_param_t params{};
  const auto status = static_cast<ucs_status_t>(
      finish(ucp_get_nbx(handle_, out.data(), out.size(), address, keys_.at(key), &params), seconds));
  if (status != UCS_OK) close();
  check(status, fmt::format("read from {}", peer_));
}

void Endpoint::close() {
  if (handle_ == nullptr) return;
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  // An orderly close would wait for a peer that may be frozen.
  params.flags = remote_ ? UCP_EP_CLOSE_FLAG_FORCE : 0;
  finish(ucp_ep_close_nbx(std::exchange(handle_, nullptr), &params), 1);
  for (const auto& [key, unpacked] : std::exchange(keys_, {})) ucp_rkey_destroy(unpacked);
}

void release_hangup_signal() {
  static std::once_flag once;
  std::call_once(once, ucs_debug_disable_signal, SIGHUP);
}

}  // namespace troupe::ucx
