#include <cstdlib>
#include <cstring>

#include <c10/cuda/CUDAGuard.h>
#include <nccl.h>

#include <troupe/io/error.hpp>
#include <troupe/kernels/cuda/nccl.hpp>

namespace troupe::cuda {
namespace {

/// A trainer that is both sharded and tensor-parallel has two communicators on one GPU. Their kernels can deadlock
/// unless every rank runs them in one order, and this makes NCCL keep the order in which the host started them. It is
/// set before main(), when no other thread can be reading the environment.
[[gnu::constructor]] void order_launches() { ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", /*replace=*/0); }

/// Returns whether the call has finished.
bool check(ncclResult_t result, std::string_view action) {
  if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
  const std::string text =
      fmt::format("NCCL could not {}: {}. {}", action, ncclGetErrorString(result), ncclGetLastError(nullptr));
  if (result == ncclRemoteError || result == ncclSystemError) throw PeerError("{}", text);
  throw Error("{}", text);
}

/// It uses NCCL's non-blocking mode, the only one in which a rank that waits to connect can be aborted.
class Nccl final : public gpu::Communicator {
 public:
  Nccl(c10::Device device, const std::string& id, int rank, int size) : device_(device), rank_(rank), size_(size) {
    ncclUniqueId unique;
    ensure(id.size() == sizeof unique, "a group's id is NCCL's");
    std::memcpy(&unique, id.data(), sizeof unique);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    const c10::cuda::CUDAGuard on_device(device_);
    check(ncclCommInitRankConfig(&handle_, size, unique, rank, &config), "form a group");
  }

  Nccl(const Nccl&) = delete;
  Nccl& operator=(const Nccl&) = delete;

  // ncclCommDestroy would wait for peers that may be lost.
  ~Nccl() override {
    const c10::cuda::CUDAGuard on_device(device_);
    ncclCommAbort(handle_);
  }

  /// NCCL works in place when a rank's part lies at its own offset in the whole.
  void start(Kind kind, std::span<const std::span<std::byte>> buffers, c10::Stream stream) override {
    const c10::cuda::CUDAGuard on_device(device_);
    cudaStream_t on = c10::cuda::CUDAStream(stream).stream();
    check(ncclGroupStart(), "start a collective");
    for (const std::span<std::byte> bytes : buffers) {
      const std::size_t part = bytes.size() / size_;
      std::byte *all = bytes.data(), *own = all + rank_ * part;
      if (kind == Kind::sum) {
        check(ncclAllReduce(all, all, bytes.size() / sizeof(float), ncclFloat, ncclSum, handle_, on), "start a sum");
      } else if (kind == Kind::narrow_sum) {
        check(ncclAllReduce(all, all, bytes.size() / 2, ncclBfloat16, ncclSum, handle_, on), "start a sum");
      } else if (kind == Kind::scattered_sum) {
        check(ncclReduceScatter(all, own, part / sizeof(float), ncclFloat, ncclSum, handle_, on),
              "start a scattered sum");
      } else {
        check(ncclAllGather(own, all, part, ncclUint8, handle_, on), "start a gather");
      }
    }
    check(ncclGroupEnd(), "start a collective");
  }

  void start(const Exchange& exchange, c10::Stream stream) override {
    const c10::cuda::CUDAGuard on_device(device_);
    cudaStream_t on = c10::cuda::CUDAStream(stream).stream();
    const std::byte* sent = exchange.sent;
    std::byte* received = exchange.received;
    check(ncclGroupStart(), "start an all-to-all");
    for (int peer = 0; peer < size_; ++peer) {
      const std::size_t out = exchange.sent_bytes[peer], in = exchange.received_bytes[peer];
      if (out > 0) check(ncclSend(sent, out, ncclUint8, peer, handle_, on), "start an all-to-all");
      if (in > 0) check(ncclRecv(received, in, ncclUint8, peer, handle_, on), "start an all-to-all");
      sent += out;
      received += in;
    }
    check(ncclGroupEnd(), "start an all-to-all");
  }

  bool ready() override {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(handle_, &state), "read its state");
    return check(state, "reach the other ranks");
  }

 private:
  c10::Device device_;
  int rank_, size_;
  ncclComm_t handle_ = nullptr;
};

}  // namespace

std::string nccl_version() {
  int version = 0;
  check(ncclGetVersion(&version), "tell its version");
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string new_nccl_id() {
  ncclUniqueId id;
  check(ncclGetUniqueId(&id), "make a group's id");
  return {id.internal, sizeof id.internal};
}

std::unique_ptr<gpu::Communicator> connect_nccl(c10::Device device, const std::string& id, int rank, int size) {
  return std::make_unique<Nccl>(device, id, rank, size);
}

}  // namespace troupe::cuda
