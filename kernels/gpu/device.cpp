#include <array>
#include <atomic>
#include <limits>
#include <mutex>

#include <ATen/Context.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <troupe/io/error.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::gpu {
namespace {

struct Opened {
  std::once_flag once;
  std::vector<std::string> warnings;
  std::array<std::atomic<bool>, op_count> passed{};
};

/// These are facts about the hardware and the build, so one set serves the process.
Opened& opened(c10::Device device) {
  static std::array<Opened, std::numeric_limits<c10::DeviceIndex>::max()> all;
  return all.at(device.index());
}

struct OpenCollectives {
  std::mutex mutex;
  std::shared_ptr<bool> token = std::make_shared<bool>();
};

OpenCollectives& open_collectives() {
  static OpenCollectives all;
  return all;
}

}  // namespace

const Inventory& inventory() {
  static const Inventory found = driver()->inventory();
  return found;
}

c10::Device device_at(std::size_t index) {
  ensure(index < inventory().devices.size(), "a GPU exists");
  return {driver()->type(), static_cast<c10::DeviceIndex>(index)};
}

const DeviceInfo& info(c10::Device device) { return inventory().devices.at(device.index()); }

std::vector<std::string> open(c10::Device device) {
  if (device.is_cpu()) return {};
  Opened& state = opened(device);
  std::call_once(state.once, [&] {
    const Verdicts verdicts = check_kernels(device);
    for (std::size_t op = 0; op < op_count; ++op) {
      state.passed[op] = verdicts[op].kind == Verdict::Kind::passed;
      if (verdicts[op].kind != Verdict::Kind::failed) continue;
      state.warnings.push_back(fmt::format("{} failed its check on GPU {} ({}), so slower code takes its place: {}",
                                           op_names[op], device.index(), info(device).name, verdicts[op].why));
    }
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
  });
  return state.warnings;
}

bool runs(Op op, c10::Device device) {
  return !device.is_cpu() && device.has_index() && opened(device).passed[static_cast<std::size_t>(op)];
}

void bind_thread(c10::Device device, Priority priority) {
  if (device.is_cpu()) return;
  at::globalContext().lazyInitDevice(device.type());
  const c10::impl::VirtualGuardImpl backend(device.type());
  driver()->make_current(device);
  backend.setDevice(device);
  backend.exchangeStream(driver()->new_stream(device, priority));
  // A pass has hundreds of short backward calls, and each would otherwise go to autograd's thread and back.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

void synchronize(c10::Device device) {
  if (!device.is_cpu()) current_stream(device).synchronize();
}

void release_cached(c10::Device device) {
  const std::scoped_lock lock(open_collectives().mutex);
  if (!device.is_cpu() && open_collectives().token.use_count() == 1) driver()->release_cached(device);
}

std::shared_ptr<void> open_collective() {
  const std::scoped_lock lock(open_collectives().mutex);
  return open_collectives().token;
}

}  // namespace troupe::gpu
