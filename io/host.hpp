#pragma once

#include <string>
#include <string_view>
#include <vector>

/// These functions describe the machine that this process runs on.
namespace troupe {

/// Returns the variable's value, or an empty string if it is not set.
std::string environment(const char* name);

std::string host_name();

/// Returns an id that is equal for processes that can share memory, whatever their hosts are called.
std::string machine_id();

/// Returns the number of NVIDIA GPUs that this process may use: those in CUDA_VISIBLE_DEVICES, or else all.
int visible_gpus();

/// Returns the lowest number that the file `name` has in this process's control groups and those above them, or
/// infinity. Two numbers are a ratio, as in cpu.max. `root` is the root of the file system.
double cgroup_limit(const std::string& name, const std::string& root = "/");

/// A list of core numbers, in rising order.
using Cores = std::vector<int>;

/// Returns the cores that the calling thread may use.
Cores allowed_cores();
/// Binds the calling thread, and those that it starts from now on.
void bind_to(const Cores& cores);
/// Returns the allowed cores of each NUMA node that has any.
std::vector<Cores> numa_nodes();

/// Writes the cores as Linux does, such as "0-3,8".
std::string describe_cores(const Cores& cores);
Cores parse_cores(const std::string& text);

/// Lets this process open as many files as the hard limit allows.
void raise_descriptor_limit();

}  // namespace troupe
