#include <algorithm>
#include <deque>
#include <optional>

#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/hash.hpp>
#include <troupe/io/host.hpp>
#include <troupe/kernels/gpu/check_process.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe::gpu {
namespace {

/// Returns what the GPU lacks for the kernel, or an empty string if it lacks nothing.
std::string_view lack_of(Op op, const DeviceInfo& gpu) {
  if (op == Op::hopper_head && gpu.capability != 90) return "needs compute capability 9.0";
  // On any other GPU, LibTorch takes a product's groups one by one, and waits for their sizes.
  if ((op == Op::grouped_matmul || op == Op::cudnn_attention) && gpu.capability != 90 && gpu.capability != 100)
    return "needs compute capability 9.0 or 10.0";
  if ((op == Op::flash_attention || op == Op::flashinfer || op == Op::matmul) && !gpu.has_bfloat16())
    return "needs compute capability 8.0";
  return "";
}

Verdicts run_checks(c10::Device device, double seconds) {
  Verdicts verdicts;
  std::deque<std::size_t> left;
  for (std::size_t op = 0; op < op_count; ++op) {
    verdicts[op].kind = Verdict::Kind::unsupported;
    verdicts[op].why = lack_of(static_cast<Op>(op), info(device));
    if (verdicts[op].why.empty()) left.push_back(op);
  }
  // After a fault nothing else runs in that process, so each failure takes a new one.
  while (!left.empty()) {
    std::vector<std::string> names(left.size());
    std::ranges::transform(left, names.begin(), [](std::size_t op) { return op_names[op]; });
    CheckProcess child(device.index(), names);
    if (const auto why = child.failure_of("device", std::max(seconds, CheckOptions().seconds))) {
      throw InputError("GPU {} ({}) of {} cannot be used: {}", device.index(), info(device).name, host_name(), *why);
    }
    for (std::optional<std::string> why; !left.empty() && !why; left.pop_front()) {
      why = child.failure_of(op_names[left.front()], seconds);
      verdicts[left.front()].kind = why ? Verdict::Kind::failed : Verdict::Kind::passed;
      if (why) verdicts[left.front()].why = *why;
    }
  }
  return verdicts;
}

fs::path cache_file(c10::Device device) {
  const auto checksum_of = [](const std::string& text) { return checksum(std::as_bytes(std::span(text))); };
  static const std::uint64_t build = checksum_of(read_file(own_program));
  fs::path folder = environment("TROUPE_CACHE");
  if (folder.empty()) {
    const std::string common = environment("XDG_CACHE_HOME");
    folder = resolve_path(common.empty() ? "~/.cache" : common, ".") / "troupe";
  }
  const std::uint64_t key = checksum_of(fmt::format("{} {} {}", build, info(device).uuid, inventory().versions));
  return folder / "gpu-checks" / fmt::format("{:016x}.json", key);
}

/// Returns nothing if the cached verdicts are absent or damaged.
std::optional<Verdicts> read_cache(c10::Device device) try {
  const Json file = read_json_object(cache_file(device));
  Verdicts verdicts;
  for (std::size_t op = 0; op < op_count; ++op) {
    const Json& entry = file.at(std::string(op_names[op]));
    verdicts[op] = {entry.at("verdict").get<Verdict::Kind>(), entry.at("why")};
    if (verdicts[op].kind > Verdict::Kind::unsupported) return std::nullopt;
  }
  return verdicts;
} catch (const std::exception&) {
  return std::nullopt;
}

/// Returns false if it cannot write, as in a home folder that is read-only. That only costs the next run the checks.
bool write_cache(c10::Device device, const Verdicts& verdicts) try {
  Json file;
  for (std::size_t op = 0; op < op_count; ++op) {
    file[std::string(op_names[op])] = {{"verdict", verdicts[op].kind}, {"why", verdicts[op].why}};
  }
  const fs::path path = cache_file(device);
  fs::create_directories(path.parent_path());
  write_json(path, file);
  return true;
} catch (const std::exception&) {
  return false;
}

}  // namespace

Verdicts check_kernels(c10::Device device, const CheckOptions& options) {
  if (const auto cached = options.afresh ? std::nullopt : read_cache(device)) return *cached;
  Verdicts verdicts = run_checks(device, options.seconds);
  // A GPU that another job has filled, or a child that someone has ended, says nothing about a kernel.
  const auto may_pass = [](const Verdict& verdict) {
    return std::ranges::any_of(
        std::array{"out of memory", "ALLOC_FAILED", "SIGTERM", "SIGKILL", "SIGINT", "SIGHUP", "SIGUSR"},
        [&](const char* cause) { return verdict.why.find(cause) != std::string::npos; });
  };
  if (std::ranges::none_of(verdicts, may_pass)) write_cache(device, verdicts);
  return verdicts;
}

}  // namespace troupe::gpu
