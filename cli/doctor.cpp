#include <ATen/Version.h>
#include <fmt/ranges.h>
#include <torch/version.h>

#include "commands.hpp"
#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/net/ucx.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/kernels/cpu/cores.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::cli {
namespace {

void print(std::string_view label, std::string_view text) {
  fmt::print("{:<20}{}\n", label, printable_lines(text));
  std::fflush(stdout);
}

std::string network_devices() {
  const std::string listed = environment("UCX_NET_DEVICES");
  return listed.empty() ? "all" : listed;
}

/// Each of these checks returns whether all is well.
bool show_ucx() try {
  const ucx::Context context(network_devices());
  print("UCX transports", fmt::format("{}", fmt::join(context.transports(), ", ")));
  return true;
} catch (const InputError& error) {
  print("UCX transports", error.what());
  return false;
}

bool show_gpu(c10::Device device, bool recheck) try {
  const gpu::DeviceInfo& info = gpu::info(device);
  print(fmt::format("GPU {}", device.index()),
        fmt::format("{}, compute capability {}.{}, {:.1f} GiB", info.name, info.capability / 10, info.capability % 10,
                    info.memory_mib / 1024));
  const gpu::Verdicts verdicts = gpu::check_kernels(device, {.afresh = recheck});
  for (std::size_t op = 0; op < gpu::op_count; ++op) {
    const auto& [kind, why] = verdicts[op];
    constexpr std::array words{"passed", "FAILED, and slower code takes its place: ", "not used: "};
    print(fmt::format("  {}", gpu::op_names[op]), words.at(static_cast<std::size_t>(kind)) + why);
  }
  const std::string why = gpu::why_not_shared(device, "");
  print("  shared_buckets", why.empty() ? "passed" : "not used, so weights go through the host's memory: " + why);
  return std::ranges::count(verdicts, gpu::Verdict::Kind::failed, &gpu::Verdict::kind) == 0;
} catch (const InputError& error) {
  print("  FAILED", error.what());
  return false;
}

}  // namespace

int doctor(const DoctorArguments& arguments) {
  const gpu::Inventory& found = gpu::inventory();
  print("versions", fmt::format("Troupe {}, LibTorch {}, UCX {}{}{}", TROUPE_VERSION, TORCH_VERSION, ucx::version(),
                                found.versions.empty() ? "" : ", ", found.versions));
  print("CPU",
        fmt::format("{} cores, {}, {:.1f} GiB", available_cores(), at::get_cpu_capability(), host_memory_mib() / 1024));
  bool well = show_ucx();
  if (found.devices.empty()) {
    const int unused = visible_gpus();
    print("GPU",
          fmt::format("{}: {}", unused > 0 ? fmt::format("{} that cannot be used", unused) : "none", found.problem));
    well = well && unused == 0;
  }
  for (std::size_t index = 0; index < found.devices.size(); ++index) {
    well = show_gpu(gpu::device_at(index), arguments.recheck) && well;
  }
  return well ? 0 : 1;
}

}  // namespace troupe::cli
