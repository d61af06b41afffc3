#pragma once

#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/memory/estimate.hpp>

namespace troupe {

/// Where a run is meant to go. With neither figure, hosts like this one.
struct Hardware {
  /// Returns `host_gib`, or else the memory of this host.
  double host_mib() const;

  std::optional<double> host_gib;
  /// Each trainer and sampler has an accelerator with this much memory. The hosts' counts only if it is given too.
  std::optional<double> device_gib;
  /// There are only this many of them, unless it is 0.
  std::size_t gpus = 0;
};

/// Returns the cheapest few changes that it finds with which the run fits, as `--set` takes them. Only cluster.colocate
/// changes what is learned, by lowering the staleness. Empty if it fits as it is, and nothing if no such changes are
/// enough.
std::optional<std::vector<std::string>> settings_to_fit(const RunConfig& config, const Workload& workload,
                                                        const Hardware& hardware);

/// The estimate, a line for each role, and whether it fits.
std::string describe_memory(const RunConfig& config, const Workload& workload, const Hardware& hardware);

}  // namespace troupe
