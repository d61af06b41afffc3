#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <troupe/engine/config/role_table.hpp>
#include <troupe/io/formats/wire.hpp>

namespace troupe {

/// What a worker finds on its GPU before it puts anything there.
struct GpuReport {
  std::string role;
  std::int64_t rank = 0;
  /// This is the GPU's UUID, which is the same in every process that sees it.
  std::string gpu;
  double free_mib = 0, total_mib = 0;
  /// A stage says how much it will take.
  double needed_mib = 0;

  TROUPE_WIRE(role, rank, gpu, free_mib, total_mib, needed_mib)
};

/// The memory that a job has on one GPU beside what its stages take, and the roles that share it.
struct GpuShare {
  double free_mib = 0, total_mib = 0;
  std::int64_t trainers = 0, samplers = 0;

  TROUPE_WIRE(free_mib, total_mib, trainers, samplers)
};

/// Finds out which roles of a job share a GPU, and what other programs have left of it.
///
/// Roles start in any order, and a later one finds less free memory. But each reports before it allocates, so the
/// largest figure for a GPU is from before the job took any. A role that is replaced gets the same answer again.
class GpuCensus {
 public:
  explicit GpuCensus(const RunConfig& config) : roles_(config) {}

  void add(const GpuReport& report);
  /// Returns the sampler's GpuShare, or nothing until every worker of the table that has a device has reported. A
  /// sampler beyond those, which joins a running job, has only the memory that it found itself.
  std::optional<GpuShare> share_of(const GpuReport& sampler) const;

 private:
  bool is_extra(const GpuReport& report) const { return report.rank >= roles_.at(report.role).count; }

  RoleTable roles_;
  std::map<std::pair<std::string, std::int64_t>, GpuReport> reports_;
  std::map<std::string, double> free_mib_by_gpu_;
};

}  // namespace troupe
