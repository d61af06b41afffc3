#include <algorithm>

#include <troupe/engine/memory/census.hpp>

namespace troupe {

void GpuCensus::add(const GpuReport& report) {
  if (is_extra(report)) return;
  reports_[{report.role, report.rank}] = report;
  double& free_mib = free_mib_by_gpu_[report.gpu];
  free_mib = std::max(free_mib, report.free_mib);
}

std::optional<GpuShare> GpuCensus::share_of(const GpuReport& sampler) const {
  std::int64_t expected = 0;
  for (const RoleSpec& role : roles_) expected += has_device(role) ? role.count : 0;
  if (std::ssize(reports_) < expected) return std::nullopt;
  GpuShare share{.total_mib = sampler.total_mib};
  for (const auto& [worker, report] : reports_) {
    if (report.gpu != sampler.gpu) continue;
    const RoleKind kind = roles_.at(report.role).kind;
    share.trainers += kind == RoleKind::trainer ? 1 : 0;
    share.samplers += samples(kind) ? 1 : 0;
    share.free_mib -= report.needed_mib;
  }
  if (is_extra(sampler)) return GpuShare{sampler.free_mib, sampler.total_mib, share.trainers, 1};
  share.free_mib += free_mib_by_gpu_.at(sampler.gpu);
  return share;
}

}  // namespace troupe
