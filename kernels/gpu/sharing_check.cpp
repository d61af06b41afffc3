// This checks whether a bucket in a GPU's memory reaches another process. On one host that takes CUDA's IPC, which
// containers and virtual machines may lack, and which UCX never uses within a process. So one child lends a bucket, and
// a child of that one reads it as a sampler would.

#include <ATen/ops/randint.h>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/wire.hpp>
#include <troupe/io/net/tls.hpp>
#include <troupe/io/net/ucx.hpp>
#include <troupe/kernels/gpu/check_process.hpp>
#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/memory.hpp>

namespace troupe::gpu {
namespace {

// The bucket is large enough for UCX to choose the protocol that it would for a slice of weights.
constexpr std::int64_t bucket_bytes = 4 << 20;
constexpr double read_seconds = 20;

struct Offer {
  std::string network_devices, secret, server, key;
  std::uint64_t address = 0, checksum = 0;

  TROUPE_WIRE(network_devices, secret, server, key, address, checksum)
};

/// Returns why the check has failed, or an empty string if it has passed.
std::string run_check(std::size_t gpu, const std::string& check, std::string_view input, double seconds) {
  CheckProcess child(gpu, {check}, input);
  if (auto why = child.failure_of("device", CheckOptions().seconds)) return *why;
  return child.failure_of(check, seconds).value_or("");
}

}  // namespace

std::string why_not_shared(c10::Device device, const std::string& network_devices) {
  return run_check(device.index(), "lend", network_devices, CheckOptions().seconds);
}

void lend_to_another_process(c10::Device device, const std::string& network_devices) {
  const std::string secret = tls::make_secret();
  const auto context = std::make_shared<ucx::Context>(network_devices, secret);
  if (!context->moves(driver()->memory_type())) throw Error("UCX has no transport for it. Check UCX_TLS");
  const ucx::Region bucket(context, allocate(device, bucket_bytes), bucket_bytes, driver()->memory_type());
  const auto values = at::randint(256, {bucket_bytes}, at::kByte);
  gpu::copy(borrow(bucket.bytes(), at::kByte), values);
  const ucx::Server server(context);
  const Offer offer{network_devices,
                    secret,
                    server.address(),
                    bucket.key(),
                    std::bit_cast<std::uint64_t>(bucket.bytes().data()),
                    checksum({static_cast<const std::byte*>(values.const_data_ptr()), bucket_bytes})};
  const std::size_t next_gpu = (device.index() + 1) % inventory().devices.size();
  const std::string why = run_check(next_gpu, "read", wire::encode(offer), 2 * read_seconds);
  if (!why.empty()) throw Error("{}", why);
}

void read_from_another_process(c10::Device device, const std::string& offer_bytes) {
  const auto offer = wire::decode<Offer>(offer_bytes);
  const auto context = std::make_shared<ucx::Context>(offer.network_devices, offer.secret);
  const ucx::Region landing(context, allocate(device, bucket_bytes), bucket_bytes, driver()->memory_type());
  ucx::Worker worker(context);
  ucx::Endpoint link(worker, offer.server, "another process");
  // Without it UCX would stand in for the read with small messages, which is far slower than a bucket in host memory.
  if (driver()->memory_type() == MemoryType::cuda && link.transports().find("cuda_ipc") == std::string::npos) {
    throw Error("UCX does not offer cuda_ipc, but only {}", link.transports());
  }
  link.start_read(offer.key, offer.address, driver()->memory_type(), landing, landing.bytes());
  if (!link.finish_read(read_seconds)) throw Error("nothing arrived within {} s", read_seconds);
  if (checksum(landing.bytes()) != offer.checksum) throw Error("it arrived damaged");
}

}  // namespace troupe::gpu
