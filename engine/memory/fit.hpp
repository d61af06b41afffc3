#pragma once

#include <optional>
#include <string>
#include <vector>

#include <troupe/engine/memory/estimate.hpp>

namespace troupe {

/// Where a run is meant to go. With neither figure, that is hosts like this one.
struct Hardware {
  /// Returns `host_gib`, or else the memory of this host.
  double host_mib() const;

  std::optional<double> host_gib;
  /// Each trainer and sampler has an accelerator with this much memory. The hosts' memory counts only if it is given
  /// too.
  std::optional<double> device_gib;
  /// There are only this many accelerators, unless it is 0.
  std::size_t gpus = 0;
};

/// Returns the cheapest few changes that it finds with which the run fits, as `--set` takes them. Only cluster.colocate
/// changes what is learned, by lowering the staleness. The list is empty if the run fits as it is, and unset if no such
/// changes are enough.
std::optional<std::vector<std::string>> settings_to_fit(const RunConfig& config, const Workload& workload,
                                                        const Hardware& hardware);

/// Describes the estimate, with a line for each role, and says whether the run fits.
std::string describe_memory(const RunConfig& config, const Workload& workload, const Hardware& hardware);

}  // namespace troupe
