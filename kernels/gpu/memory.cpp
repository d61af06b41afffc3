#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <unordered_map>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <troupe/kernels/gpu/device.hpp>
#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/gpu/simt/kernels.hpp>

namespace troupe::gpu {
namespace {

/// A side stream and its two pinned buffers.
class Lane {
 public:
  explicit Lane(at::Device device)
      : stream(driver()->new_stream(device, Priority::urgent)),
        buffers_(pinned_bytes(device, 2 * buffer_bytes)),
        crossed_{c10::Event(device.type()), c10::Event(device.type())} {}

  /// upload() and download() take flat bytes.
  void upload(const at::Tensor& to, const std::byte* from) {
    for (std::int64_t piece = 0; piece < pieces(to); ++piece) {
      const at::Tensor part = part_of(to, piece), buffer = buffer_for(part, piece);
      wait(piece);
      std::memcpy(buffer.data_ptr(), from + piece * buffer_bytes, part.numel());
      part.copy_(buffer, /*non_blocking=*/true);
      crossed_[piece % 2].record(stream);
    }
  }

  void download(std::byte* to, const at::Tensor& from) {
    for (std::int64_t piece = 0; piece <= pieces(from); ++piece) {
      if (piece < pieces(from)) {
        buffer_for(part_of(from, piece), piece).copy_(part_of(from, piece), /*non_blocking=*/true);
        crossed_[piece % 2].record(stream);
      }
      if (piece == 0) continue;
      const at::Tensor buffer = buffer_for(part_of(from, piece - 1), piece - 1);
      wait(piece - 1);
      std::memcpy(to + (piece - 1) * buffer_bytes, buffer.const_data_ptr(), buffer.numel());
    }
  }

  std::mutex mutex;
  const c10::Stream stream;

 private:
  static constexpr std::int64_t buffer_bytes = 1 << 20;

  static std::int64_t pieces(const at::Tensor& bytes) { return simt::parts_of(bytes.numel(), buffer_bytes); }
  static at::Tensor part_of(const at::Tensor& bytes, std::int64_t piece) {
    return bytes.slice(0, piece * buffer_bytes, (piece + 1) * buffer_bytes);
  }
  at::Tensor buffer_for(const at::Tensor& part, std::int64_t piece) const {
    return buffers_.narrow(0, piece % 2 * buffer_bytes, part.numel());
  }
  void wait(std::int64_t piece) const {
    if (crossed_[piece % 2].was_marked_for_recording()) crossed_[piece % 2].synchronize();
  }

  at::Tensor buffers_;
  std::array<c10::Event, 2> crossed_;
};

/// Pinned buffers that take turns, so that the host can fill one while the copies from the others wait on a stream.
class Outbox {
 public:
  static constexpr std::int64_t buffer_bytes = 2 << 20;

  explicit Outbox(at::Device device) : buffers_(pinned_bytes(device, turns * buffer_bytes).view({turns, -1})) {}

  void send(const at::Tensor& to, const std::byte* from) {
    const std::scoped_lock lock(mutex_);
    const std::int64_t turn = next_++ % turns;
    std::optional<c10::Event>& crossed = crossed_.at(turn);
    if (crossed && !crossed->query()) crossed->synchronize();
    const at::Tensor buffer = buffers_[turn].narrow(0, 0, to.numel());
    std::memcpy(buffer.data_ptr(), from, to.numel());
    to.copy_(buffer, /*non_blocking=*/true);
    crossed.emplace(to.device().type()).record(current_stream(to.device()));
  }

 private:
  static constexpr std::int64_t turns = 8;

  std::mutex mutex_;
  at::Tensor buffers_;
  std::array<std::optional<c10::Event>, turns> crossed_;
  std::int64_t next_ = 0;
};

/// The registry is never destroyed: by then the driver may have gone.
struct Registry {
  static Registry& instance() {
    static auto* registry = new Registry;
    return *registry;
  }

  std::shared_mutex mutex;
  /// The key is the address of an allocation's end.
  std::map<const std::byte*, std::pair<const std::byte*, at::Device>> allocations;
  std::map<std::pair<at::DeviceIndex, unsigned>, Lane> lanes;
  /// Each stream has its own, so that a sampler's copy never waits behind a trainer's kernels.
  std::unordered_map<c10::Stream, Outbox> outboxes;
};

Lane& next_lane(at::Device device) {
  // It takes this many threads' memcpy to fill the bus.
  constexpr unsigned lanes = 4;
  static std::atomic<unsigned> next = 0;
  const std::scoped_lock lock(Registry::instance().mutex);
  return Registry::instance().lanes.try_emplace({device.index(), next++ % lanes}, device).first->second;
}

/// Returns how many blocks share each piece, if the longest has this many bytes.
std::int64_t blocks_for(std::int64_t bytes) {
  constexpr std::int64_t bytes_per_block = 32768, max_blocks = 256;
  return std::min(max_blocks, 1 + bytes / bytes_per_block);
}

/// The copies within one GPU that copy_together() has been given so far.
class CopyBatch {
 public:
  explicit CopyBatch(at::Device device) : stream_(next_lane(device).stream) {}

  void add(const at::Tensor& to, const at::Tensor& from) {
    const auto fits = [&](const at::Tensor& x) {
      return x.is_contiguous() && x.sizes() == to.sizes() && (x.dtype() == at::kFloat || x.dtype() == at::kBFloat16);
    };
    const auto values_of = [](const at::Tensor& x) {
      return simt::Values{const_cast<void*>(x.const_data_ptr()), x.dtype() == at::kBFloat16};
    };
    held_.insert(held_.end(), {to, from});
    if (fits(to) && fits(from)) return runs_.push_back({values_of(to), values_of(from), to.numel()});
    const c10::StreamGuard on_stream(stream_);
    to.copy_(from);
  }

  void finish() {
    if (!runs_.empty()) {
      const c10::StreamGuard on_stream(stream_);
      const auto bytes = std::as_bytes(std::span(runs_));
      const at::Tensor& sent =
          held_.emplace_back(at::empty({std::ssize(bytes)}, at::dtype(at::kByte).device(stream_.device())));
      send(sent, bytes);
      const std::int64_t longest = std::ranges::max(runs_, {}, &simt::Casts::Run::size).size;
      driver()->launch(stream_.device(),
                       simt::Kernel{simt::Casts{static_cast<const simt::Casts::Run*>(sent.const_data_ptr()),
                                                std::ssize(runs_), blocks_for(4 * longest)}});
    }
    stream_.synchronize();
  }

 private:
  c10::Stream stream_;
  std::vector<simt::Casts::Run> runs_;
  std::vector<at::Tensor> held_;
};

/// It is set during this thread's copy_together().
thread_local std::map<at::DeviceIndex, CopyBatch>* open_batches = nullptr;

/// Runs `work` on one of the device's lanes, and waits for it.
template <class Work>
void on_lane(at::Device device, const Work& work) {
  Lane& lane = next_lane(device);
  const std::scoped_lock lock(lane.mutex);
  const c10::StreamGuard on_stream(lane.stream);
  work(lane);
  lane.stream.synchronize();
}

at::Device device_of(const std::byte* address) {
  Registry& registry = Registry::instance();
  const std::shared_lock lock(registry.mutex);
  const auto found = registry.allocations.upper_bound(address);
  return found != registry.allocations.end() && found->second.first <= address ? found->second.second : at::kCPU;
}

at::Tensor as_bytes(const at::Tensor& dense) { return dense.view(-1).view(at::kByte); }

}  // namespace

std::shared_ptr<std::byte> allocate(at::Device device, std::size_t bytes) {
  const std::shared_ptr<std::byte> memory = driver()->allocate(device, bytes);
  const std::scoped_lock lock(Registry::instance().mutex);
  Registry::instance().allocations.try_emplace(memory.get() + bytes, memory.get(), device);
  return {memory.get(), [memory, bytes](std::byte* start) {
            const std::scoped_lock ending(Registry::instance().mutex);
            Registry::instance().allocations.erase(start + bytes);
          }};
}

at::Tensor borrow(std::span<const std::byte> bytes, at::ScalarType type) {
  const at::Device device = device_of(bytes.data());
  const auto count = static_cast<std::int64_t>(bytes.size() / at::elementSize(type));
  return at::for_blob(const_cast<std::byte*>(bytes.data()), {count})
      .options(at::dtype(type).device(device))
      .target_device(device)
      .make_tensor();
}

at::Tensor pinned_bytes(at::Device device, std::size_t bytes) {
  struct Pinned {
    Pinned(at::Device device, std::size_t bytes) : pages(bytes), lock(driver()->pin(device, pages.bytes())) {}

    Pages pages;
    std::shared_ptr<void> lock;
  };
  if (bytes == 0) return at::empty({0}, at::kByte);
  const auto pinned = std::make_shared<Pinned>(device, bytes);
  return at::from_blob(pinned->pages.bytes().data(), {static_cast<std::int64_t>(bytes)}, [pinned](void*) {}, at::kByte);
}

void copy(const at::Tensor& to, const at::Tensor& from) {
  if (to.numel() == 0 || (to.is_cpu() && from.is_cpu())) return void(to.copy_(from));
  if (open_batches != nullptr && to.device() == from.device())
    return open_batches->try_emplace(to.device().index(), to.device()).first->second.add(to, from);
  // Values cross in the type that the host has, and the device converts them.
  on_lane(to.is_cpu() ? from.device() : to.device(), [&](Lane& lane) {
    if (from.is_cpu()) {
      const auto dense = from.contiguous(), staged = at::empty(to.sizes(), to.options().dtype(from.scalar_type()));
      lane.upload(as_bytes(staged), static_cast<const std::byte*>(dense.const_data_ptr()));
      to.copy_(staged);
    } else if (to.is_cpu()) {
      const auto dense = to.is_contiguous() ? to : at::empty(to.sizes(), to.options());
      const auto staged = at::empty(to.sizes(), from.options().dtype(to.scalar_type())).copy_(from);
      lane.download(static_cast<std::byte*>(dense.data_ptr()), as_bytes(staged));
      if (!dense.is_same(to)) to.copy_(dense);
    } else {
      to.copy_(from);
    }
  });
}

void copy_together(const std::function<void()>& copies) {
  std::map<at::DeviceIndex, CopyBatch> batches;
  std::exception_ptr failure;
  open_batches = &batches;
  try {
    copies();
  } catch (...) {
    failure = std::current_exception();
  }
  open_batches = nullptr;
  // It waits after a failure too, since the caller may then free their memory.
  for (auto& [device, batch] : batches) batch.finish();
  if (failure) std::rethrow_exception(failure);
}

void send(const at::Tensor& to, std::span<const std::byte> bytes) {
  if (std::ssize(bytes) > Outbox::buffer_bytes) return void(as_bytes(to).copy_(borrow(bytes, at::kByte)));
  std::unique_lock finding(Registry::instance().mutex);
  Outbox& outbox = Registry::instance().outboxes.try_emplace(current_stream(to.device()), to.device()).first->second;
  finding.unlock();
  outbox.send(as_bytes(to), bytes.data());
}

at::Tensor upload(std::span<const std::byte> bytes, at::ScalarType type, at::Device device) {
  const at::Tensor values = borrow(bytes, type);
  if (device.is_cpu()) return values.clone();
  at::Tensor sent = at::empty(values.sizes(), at::dtype(type).device(device));
  if (!bytes.empty()) send(sent, bytes);
  return sent;
}

std::vector<std::uint64_t> checksums(std::span<const std::span<const std::byte>> pieces) {
  const at::Device device = pieces.empty() ? at::kCPU : device_of(pieces.front().data());
  if (device.is_cpu()) return simt::Checksums::on_host(pieces);
  const auto* first = reinterpret_cast<const unsigned char*>(pieces.front().data());
  std::vector<simt::Checksums::Piece> places;
  std::int64_t longest = 0;
  for (const std::span<const std::byte> piece : pieces) {
    places.push_back({piece.data() - pieces.front().data(), std::ssize(piece)});
    longest = std::max(longest, std::ssize(piece));
  }
  const std::int64_t count = std::ssize(pieces), each = blocks_for(longest);
  std::vector<std::uint64_t> by_block(count * each), sums(count);
  on_lane(device, [&](Lane& lane) {
    const auto longs = at::dtype(at::kLong).device(device);
    const auto sent = upload(std::as_bytes(std::span(places)), at::kLong, device),
               found = at::empty({count, each}, longs);
    driver()->launch(
        device, simt::Kernel{simt::Checksums{first, static_cast<const simt::Checksums::Piece*>(sent.const_data_ptr()),
                                             static_cast<std::uint64_t*>(found.data_ptr()), count, each}});
    lane.download(reinterpret_cast<std::byte*>(by_block.data()), as_bytes(found));
  });
  for (std::int64_t block = 0; block < count * each; ++block) sums[block / each] += by_block[block];
  return sums;
}

}  // namespace troupe::gpu
