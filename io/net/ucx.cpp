#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <csignal>
#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include <fmt/ranges.h>
#include <poll.h>
#include <ucp/api/ucp.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/net/ucx.hpp>
#include <troupe/io/net/ucx_calls.hpp>

namespace troupe::ucx {
namespace {

void release(void* request) {
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
}

/// All regions of this process.
class Regions {
 public:
  static Regions& all() {
    // The object is never destroyed, since a server's thread may outlast main.
    static auto* const regions = new Regions;
    return *regions;
  }

  void add(std::shared_ptr<ucp_mem> handle, std::span<const std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    bytes_.emplace(std::move(handle), bytes);
  }

  void remove(const std::shared_ptr<ucp_mem>& handle) {
    const std::scoped_lock lock(mutex_);
    bytes_.erase(handle);
  }

  /// Returns the region that has all these bytes, or null if there is none.
  std::shared_ptr<ucp_mem> find(const void* address, std::size_t size) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [handle, bytes] : bytes_) {
      const std::size_t offset = std::bit_cast<std::uintptr_t>(address) - std::bit_cast<std::uintptr_t>(bytes.data());
      if (offset <= bytes.size() && size <= bytes.size() - offset) return handle;
    }
    return nullptr;
  }

 private:
  std::mutex mutex_;
  std::map<std::shared_ptr<ucp_mem>, std::span<const std::byte>> bytes_;
};

}  // namespace

/// TCP has no one-sided read, and UCX's stand-in for one copies the bytes at both ends. So a reader asks for them.
struct SendRequest {
  static constexpr unsigned id = 1;

  const void* address;
  std::size_t size;
  ucp_tag_t tag;
  MemoryType type;

  static ucs_status_t answer(void* worker, const void* header, std::size_t header_size, void* /*data*/,
                             std::size_t /*size*/, const ucp_am_recv_param_t* received) {
    const bool has_sender = (received->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) != 0;
    if (header_size != sizeof(SendRequest) || !has_sender) return UCS_OK;
    SendRequest request{};
    std::memcpy(&request, header, sizeof request);
    // A reader that was given up may ask for a region that is gone. It gets no bytes, and its checksum tells it so.
    auto memory = Regions::all().find(request.address, request.size);
    if (!memory) request = {nullptr, 0, request.tag, MemoryType::host};
    // The memory type is named, since without its hooks on allocations UCX may take a GPU's address for the host's.
    const ucp_request_param_t params{.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                     .memory_type = native(request.type)};
    void* send = ucp_tag_send_nbx(received->reply_ep, request.address, request.size, request.tag, &params);
    if (UCS_PTR_IS_PTR(send)) static_cast<Worker*>(worker)->sends_.emplace(send, std::move(memory));
    return UCS_OK;
  }
};

Region::Region(std::shared_ptr<Context> context, std::size_t size, Kind kind) {
  const auto pages = kind == Kind::shared ? nullptr : std::make_shared<Pages>(size);
  map(std::move(context), {pages, pages ? pages->bytes().data() : nullptr}, size);
}

Region::Region(std::shared_ptr<Context> context, std::shared_ptr<std::byte> memory, std::size_t size, MemoryType type)
    : type_(type) {
  map(std::move(context), std::move(memory), size);
}

void Region::map(std::shared_ptr<Context> context, std::shared_ptr<std::byte> memory, std::size_t size) {
  std::byte* const address = memory.get();
  ucp_context* const owner = context->handle();
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS |
                      UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  params.address = address;
  params.length = size;
  params.flags = address == nullptr ? UCP_MEM_MAP_ALLOCATE : 0;
  params.memory_type = native(type_);
  ucp_mem* handle = nullptr;
  check(ucp_mem_map(owner, &params, &handle), "register memory (check ulimit -l)");
  handle_ = {handle, [context = std::move(context), memory = std::move(memory)](ucp_mem* mapped) {
               ucp_mem_unmap(context->handle(), mapped);
             }};
  ucp_mem_attr_t attributes{};
  attributes.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
  void* packed = nullptr;
  std::size_t key_size = 0;
  ucs_status_t status = ucp_mem_query(handle, &attributes);
  // The successor of ucp_rkey_pack, ucp_memh_pack, aborts when asked for a remote key.
  if (status == UCS_OK) status = ucp_rkey_pack(owner, handle, &packed, &key_size);
  check(status, "pack a memory key");
  bytes_ = {address != nullptr ? address : static_cast<std::byte*>(attributes.address), size};
  key_.assign(static_cast<const char*>(packed), key_size);
  ucp_rkey_buffer_release(packed);
  // UCX reads only its own part. That can be the same for a new region as for a freed one, which a reader still maps.
  static std::atomic<std::uint64_t> regions = 0;
  key_ += fmt::format(" {}", regions++);
  Regions::all().add(handle_, bytes_);
}

Region::~Region() { Regions::all().remove(handle_); }

Worker::Worker(std::shared_ptr<Context> context) : context_(std::move(context)) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  const std::int64_t ports = guarded_ports();
  check(ucp_worker_create(context_->handle(), &params, &handle_), "create a worker");
  if (context_->has_tcp_ && guarded_ports() == ports) {
    ucp_worker_destroy(handle_);
    throw Error("Troupe cannot guard the TCP ports of UCX {}. Use the UCX that it was built with", version());
  }
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  ucs_status_t status = ucp_worker_get_efd(handle_, &events_);
  if (status == UCS_OK) status = ucp_worker_query(handle_, &attributes);
  const ucp_am_handler_param_t handler{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = SendRequest::id,
      .cb = SendRequest::answer,
      .arg = this};
  if (status == UCS_OK) status = ucp_worker_set_am_recv_handler(handle_, &handler);
  if (status != UCS_OK) ucp_worker_destroy(handle_);
  check(status, "get a worker's address");
  address_.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(handle_, attributes.address);
}

Worker::~Worker() {
  for (const auto& [request, memory] : sends_) release(request);
  ucp_worker_destroy(handle_);
}

void Worker::progress(double seconds) {
  std::erase_if(sends_, [](const auto& send) {
    if (ucp_request_check_status(send.first) == UCS_INPROGRESS) return false;
    release(send.first);
    return true;
  });
  if (ucp_worker_progress(handle_) != 0 || ucp_worker_arm(handle_) != UCS_OK) return;
  pollfd events{events_, POLLIN, 0};
  constexpr double polling_seconds = 100e-6;
  const auto nanoseconds =
      static_cast<long>(1e9 * (context_->can_wake_ ? seconds : std::min(seconds, polling_seconds)));
  const timespec pause{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  ::ppoll(&events, 1, &pause, nullptr);
}

void Worker::wake() { ucp_worker_signal(handle_); }

Server::Server(std::shared_ptr<Context> context)
    : worker_(std::move(context)), thread_([this](const std::stop_token& stop) {
        const std::stop_callback wake(stop, [this] { worker_.wake(); });
        while (!stop.stop_requested()) worker_.progress(0.1);
      }) {}

Endpoint::Endpoint(Worker& worker, const std::string& address, std::string peer)
    : worker_(worker), peer_(std::move(peer)) {
  ucp_ep_params_t params{};
  params.field_mask =
      UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler = {[](void* failure, ucp_ep_h, ucs_status_t status) { *static_cast<int*>(failure) = status; },
                        &failure_};
  if (const ucs_status_t status = ucp_ep_create(worker.handle_, &params, &handle_); status != UCS_OK) {
    throw PeerError("UCX could not reach {}: {}. Check UCX_TLS, UCX_NET_DEVICES and any firewall", peer_,
                    ucs_status_string(status));
  }
  over_tcp_ = worker.context_->has_tags_ && transports().starts_with("tcp/");
}

Endpoint::~Endpoint() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  // An orderly close would wait for a peer that may be frozen.
  params.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* closing = ucp_ep_close_nbx(handle_, &params);
  failure_ = UCS_OK;
  wait_for(closing, 1);
  release(closing);
  for (void* request : reads_) {
    if (UCS_PTR_IS_PTR(request)) ucp_request_cancel(worker_.handle_, request);
    release(request);
  }
  forget_keys();
}

void Endpoint::forget_keys() {
  for (const auto& [packed, key] : std::exchange(keys_, {})) ucp_rkey_destroy(key.handle);
}

std::string Endpoint::transports() const {
  std::array<ucp_transport_entry_t, 16> entries{};
  ucp_ep_attr_t attributes{};
  attributes.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS;
  attributes.transports = {entries.data(), entries.size(), sizeof entries[0]};
  check(ucp_ep_query(handle_, &attributes), "describe the link to ", peer_);
  std::vector<std::string> names;
  for (const ucp_transport_entry_t& entry : std::span(entries).first(attributes.transports.num_entries)) {
    std::string name = fmt::format("{}/{}", entry.transport_name, entry.device_name);
    if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

ucp_rkey* Endpoint::unpack(const std::string& key) {
  auto found = keys_.find(key);
  if (found == keys_.end()) {
    ucp_rkey_h unpacked = nullptr;
    check<PeerError>(ucp_ep_rkey_unpack(handle_, key.data(), &unpacked), "use a memory key of ", peer_);
    found = keys_.emplace(key, Key{unpacked, true}).first;
  }
  found->second.used = true;
  return found->second.handle;
}

void Endpoint::forget_unused_keys() {
  for (auto it = keys_.begin(); it != keys_.end();) {
    if (std::exchange(it->second.used, false)) {
      ++it;
    } else {
      ucp_rkey_destroy(it->second.handle);
      it = keys_.erase(it);
    }
  }
}

const std::byte* Endpoint::map(const std::string& key, std::uint64_t address) {
  void* mapped = nullptr;
  return ucp_rkey_ptr(unpack(key), address, &mapped) == UCS_OK ? static_cast<const std::byte*>(mapped) : nullptr;
}

void Endpoint::start_read(const std::string& key, std::uint64_t address, MemoryType type, const Region& region,
                          std::span<std::byte> out) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memory_type = native(region.type_);
  params.memh = region.handle_.get();
  if (!over_tcp_) return reads_.push_back(ucp_get_nbx(handle_, out.data(), out.size(), address, unpack(key), &params));

  const SendRequest request{std::bit_cast<const void*>(address), out.size(), worker_.next_tag_++, type};
  reads_.push_back(ucp_tag_recv_nbx(worker_.handle_, out.data(), out.size(), request.tag, ~ucp_tag_t{0}, &params));
  const ucp_request_param_t asking{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                   .flags = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_COPY_HEADER};
  void* asked = ucp_am_send_nbx(handle_, SendRequest::id, &request, sizeof request, nullptr, 0, &asking);
  if (UCS_PTR_IS_ERR(asked)) failure_ = UCS_PTR_STATUS(asked);
  release(asked);
}

int Endpoint::wait_for(void* request, double seconds) {
  if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
  // The next slice of a transfer comes within this time, and waking a reader for each would slow the sender down.
  constexpr double spin_seconds = 200e-6;
  const double started = steady_seconds(), deadline = started + seconds;
  while (ucp_request_check_status(request) == UCS_INPROGRESS && steady_seconds() < started + spin_seconds)
    ucp_worker_progress(worker_.handle_);
  ucs_status_t status = UCS_INPROGRESS;
  while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS && steady_seconds() < deadline) {
    if (failure_ != UCS_OK) return failure_;
    worker_.progress(0.002);
  }
  return status;
}

bool Endpoint::finish_read(double seconds) {
  const auto status = static_cast<ucs_status_t>(wait_for(reads_.at(0), seconds));
  if (status == UCS_INPROGRESS) return false;
  check<PeerError>(status, "read from ", peer_);
  release(reads_.front());
  reads_.pop_front();
  return true;
}

}  // namespace troupe::ucx
