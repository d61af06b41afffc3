#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <troupe/io/error.hpp>
#include <troupe/io/files.hpp>
#include <troupe/io/host.hpp>

namespace troupe {
namespace {

std::string first_line(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Returns the entries of `folder` that are `prefix` and a number, in the order of their names.
std::vector<fs::path> numbered(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> found;
  std::error_code absent;
  for (const fs::path& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.filename();
    if (name.starts_with(prefix) && std::isdigit(name[prefix.size()]) != 0) found.push_back(entry);
  }
  std::ranges::sort(found);
  return found;
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string machine_id() {
  std::error_code unknown;
  return fmt::format("{} {} {}", host_name(), first_line("/proc/sys/kernel/random/boot_id"),
                     fs::read_symlink("/proc/self/ns/ipc", unknown).string());
}

int visible_gpus() {
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) return static_cast<int>(numbered("/dev", "nvidia").size());
  int count = 0;
  std::istringstream list(listed);
  // CUDA reads up to the first entry that names no device, such as -1 or NoDevFiles.
  for (std::string entry; std::getline(list, entry, ','); ++count) {
    if (std::isdigit(entry[0]) == 0 && !entry.starts_with("GPU-") && !entry.starts_with("MIG-")) break;
  }
  return count;
}

double cgroup_limit(const std::string& name, const std::string& root) {
  double lowest = HUGE_VAL;
  std::ifstream groups(fs::path(root) / "proc/self/cgroup");
  // Version 2 names no controller, and version 1 has a folder for each.
  for (std::string id, controller, group;
       std::getline(groups, id, ':') && std::getline(groups, controller, ':') && std::getline(groups, group);) {
    for (fs::path level = fs::path(group).relative_path();; level = level.parent_path()) {
      std::ifstream file(fs::path(root) / "sys/fs/cgroup" / controller / level / name);
      if (double amount = 0, period = 0; file >> amount)
        lowest = std::min(lowest, file >> period ? amount / period : amount);
      if (level.empty()) break;
    }
  }
  return lowest;
}

Cores allowed_cores() {
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof set, &set) != 0) return parse_cores(first_line("/sys/devices/system/cpu/online"));
  Cores cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

void bind_to(const Cores& cores) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) CPU_SET(core, &set);
  if (::sched_setaffinity(0, sizeof set, &set) != 0) {
    throw Error("cannot bind to cores {}: {}", describe_cores(cores), last_error());
  }
}

std::vector<Cores> numa_nodes() {
  const Cores allowed = allowed_cores();
  std::vector<Cores> nodes;
  for (const fs::path& node : numbered("/sys/devices/system/node", "node")) {
    Cores cores;
    std::ranges::set_intersection(parse_cores(first_line(node / "cpulist")), allowed, std::back_inserter(cores));
    if (!cores.empty()) nodes.push_back(std::move(cores));
  }
  return nodes.empty() ? std::vector<Cores>{allowed} : nodes;
}

std::string describe_cores(const Cores& cores) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < cores.size(); first = ++last) {
    while (last + 1 < cores.size() && cores[last + 1] == cores[last] + 1) ++last;
    text += fmt::format("{}{}", text.empty() ? "" : ",", cores[first]);
    if (last > first) text += fmt::format("-{}", cores[last]);
  }
  return text;
}

Cores parse_cores(const std::string& text) {
  Cores cores;
  std::istringstream list(text);
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (int core = first; core <= last; ++core) cores.push_back(core);
  }
  return cores;
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace troupe
