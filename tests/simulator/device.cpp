#include "device.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>

namespace troupe::simulator {
namespace {

// It goes into the top bits of an address, which the processor then refuses.
constexpr std::uint64_t tag = 0xde71;

struct Queue {
  std::deque<std::function<bool()>> work;
  std::uint64_t done = 0;

  std::uint64_t end() const { return done + work.size(); }
};

struct World {
  std::recursive_mutex mutex;
  /// Each stream has one, and the first is the default's.
  std::deque<Queue> queues{1};
  std::map<const std::byte*, const std::byte*> pinned_by_end;
  std::array<std::size_t, max_devices> used{}, peak{};
};

World& world() {
  static auto* const one = new World;
  return *one;
}

thread_local c10::DeviceIndex this_device = 0;
thread_local std::array<c10::StreamId, max_devices> these_streams{};
thread_local std::int64_t these_waits = 0;

/// A place in a stream.
struct Event {
  c10::StreamId stream;
  std::uint64_t place;

  static Event at_end_of(c10::StreamId stream) {
    const std::scoped_lock lock(world().mutex);
    return {stream, world().queues[stream].end()};
  }

  bool reach() const {
    const std::scoped_lock lock(world().mutex);
    for (Queue& queue = world().queues[stream]; queue.done < place; ++queue.done) {
      if (!queue.work.front()()) return false;
      queue.work.pop_front();
    }
    return true;
  }

  void wait() const {
    while (!reach()) std::this_thread::yield();
  }
};

class Allocation {
 public:
  explicit Allocation(std::size_t size) : size_(size), bytes_(size + 3 * margin, 0xff) {
    const std::scoped_lock lock(world().mutex);
    world().peak[device_] = std::max(world().peak[device_], world().used[device_] += size);
  }

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  ~Allocation() {
    const auto is_whole = [](const unsigned char* first) {
      return std::all_of(first, first + margin, [](unsigned char byte) { return byte == 0xff; });
    };
    if (!is_whole(data() - margin) || !is_whole(data() + size_)) {
      std::fputs("a kernel has written outside its tensor\n", stderr);
      std::abort();
    }
    const std::scoped_lock lock(world().mutex);
    world().used[device_] -= size_;
  }

  unsigned char* data() { return &bytes_[2 * margin - reinterpret_cast<std::uintptr_t>(bytes_.data()) % margin]; }

 private:
  static constexpr std::size_t margin = 512;

  std::size_t device_ = static_cast<unsigned char>(this_device), size_;
  std::vector<unsigned char> bytes_;
};

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t size) override {
    using Owner = std::shared_ptr<Allocation>;
    auto* owner = new Owner(std::make_shared<Allocation>(size));
    // A graph has its temporaries to itself.
    if (recording() != nullptr) recording()->emplace_back([kept = *owner] {});
    const auto address = std::bit_cast<void*>(std::bit_cast<std::uint64_t>((*owner)->data()) | tag << 48);
    return {address, owner, [](void* context) { delete static_cast<Owner*>(context); }, {device_type, this_device}};
  }

  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*size*/) const override {
    throw Error("the simulator does not clone storage");
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return max_devices; }
  c10::Device getDevice() const override { return {device_type, this_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { this_device = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {device_type, std::exchange(this_device, device.index())};
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::UNSAFE, device, these_streams.at(device.index()));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return c10::Stream(c10::Stream::UNSAFE, stream.device(),
                       std::exchange(these_streams.at(stream.device_index()), stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    note_wait("a stream");
    Event::at_end_of(stream.id()).wait();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index, c10::EventFlag /*flag*/) const override {
    destroyEvent(std::exchange(*event, new Event(Event::at_end_of(stream.id()))), index);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    enqueue(stream, [awaited = *static_cast<Event*>(event)] { return awaited.reach(); });
  }
  bool queryEvent(void* event) const override { return static_cast<Event*>(event)->reach(); }
  void synchronizeEvent(void* event) const override {
    note_wait("an event");
    static_cast<Event*>(event)->wait();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
};

}  // namespace

bool is_set(std::string_view word) { return environment("TROUPE_SIMULATOR").find(word) != std::string::npos; }

void install() {
  c10::impl::device_guard_impl_registry[static_cast<std::size_t>(device_type)] = new Guard;
  c10::register_privateuse1_backend("simulator");
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  c10::SetAllocator(device_type, &allocator());
}

c10::Allocator& allocator() {
  static auto* const one = new Allocator;
  return *one;
}

gpu::DeviceMemory memory(c10::Device device) {
  const std::scoped_lock lock(world().mutex);
  const auto mib = [](std::size_t bytes) { return static_cast<double>(bytes) / (1 << 20); };
  return {mib(world().used.at(device.index())), mib(world().peak.at(device.index()))};
}

void reset_peak(c10::Device device) {
  const std::scoped_lock lock(world().mutex);
  world().peak.at(device.index()) = world().used.at(device.index());
}

std::uint64_t to_host(std::uint64_t word) { return word >> 48 == tag ? word ^ tag << 48 : word; }

at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(
      std::bit_cast<void*>(to_host(std::bit_cast<std::uint64_t>(tensor.const_data_ptr()))), tensor.sizes(),
      tensor.strides(), [tensor](void*) {}, at::dtype(tensor.dtype()));
}

std::shared_ptr<void> pin(std::span<std::byte> pages) {
  const std::scoped_lock lock(world().mutex);
  world().pinned_by_end.emplace(pages.data() + pages.size(), pages.data());
  return {pages.data(), [pages](void*) {
            const std::scoped_lock ending(world().mutex);
            world().pinned_by_end.erase(pages.data() + pages.size());
          }};
}

bool is_pinned(const void* address) {
  const std::scoped_lock lock(world().mutex);
  const auto found = world().pinned_by_end.upper_bound(static_cast<const std::byte*>(address));
  return found != world().pinned_by_end.end() && found->second <= address;
}

c10::Stream new_stream(c10::Device device) {
  const std::scoped_lock lock(world().mutex);
  world().queues.emplace_back();
  return c10::Stream(c10::Stream::UNSAFE, device, std::ssize(world().queues) - 1);
}

void enqueue(c10::Stream stream, std::function<bool()> work) {
  const std::scoped_lock lock(world().mutex);
  world().queues[stream.id()].work.push_back(std::move(work));
}

void catch_up(c10::Device device) { Event::at_end_of(these_streams.at(device.index())).wait(); }

void note_wait(std::string_view what) {
  if (recording() != nullptr) throw Error("a graph cannot wait for {}", what);
  ++these_waits;
}

std::int64_t waits() { return these_waits; }

Recording*& recording() {
  thread_local Recording* own = nullptr;
  return own;
}

void perform(c10::Device device, const std::function<void()>& op) {
  catch_up(device);
  op();
  if (recording() != nullptr) recording()->push_back(op);
}

Counts& counts() {
  static Counts all{};
  return all;
}

}  // namespace troupe::simulator
