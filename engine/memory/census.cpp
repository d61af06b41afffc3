#include <algorithm>

#include <troupe/engine/memory/census.hpp>

namespace troupe {

void GpuCensus::add(const GpuReport& report) {
  if (is_extra(report)) return;
  gpu_by_role_[{report.role, report.rank}] = report.gpu;
  double& free_mib = free_mib_by_gpu_[report.gpu];
  free_mib = std::max(free_mib, report.free_mib);
}

std::optional<GpuShare> GpuCensus::share_of(const GpuReport& sampler) const {
  if (std::ssize(gpu_by_role_) < trainers_ + samplers_) return std::nullopt;
  GpuShare share{.total_mib = sampler.total_mib};
  for (const auto& [role, gpu] : gpu_by_role_) {
    if (gpu == sampler.gpu) ++(role.first == "trainer" ? share.trainers : share.samplers);
  }
  if (is_extra(sampler)) return GpuShare{sampler.free_mib, sampler.total_mib, share.trainers, 1};
  share.free_mib = free_mib_by_gpu_.at(sampler.gpu);
  return share;
}

}  // namespace troupe
