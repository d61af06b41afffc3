#pragma once

#include <cmath>

#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/config/device.hpp>
#include <troupe/engine/memory/estimate.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/gpu/device.hpp>

namespace troupe {

/// The base class of workers. It holds a share of the cores and, if the role needs them, a device and a checkpoint
/// engine for the weights.
template <class Actor>
class ComputingRole : public RoleActor<Actor> {
 protected:
  /// Opens the device of this slot, for the calling thread.
  ComputingRole(RoleActor<Actor> role, Engine engine, std::size_t slot, int core_weight, int fixed_threads = 0)
      : RoleActor<Actor>(std::move(role)),
        engine_(std::move(engine)),
        seat_(this->process().cores, core_weight, fixed_threads) {
    if (!has_device(spec())) return;
    require_named_devices(this->config(), spec());
    const OpenDevice opened = open_device(this->config(), slot, samples(spec().kind));
    device_ = opened.device;
    if (device_.is_cpu()) return;
    // A process that has outlived a coordinator still holds what its role of that time had freed.
    gpu::release_cached(device_);
    const gpu::DeviceInfo& info = gpu::info(device_);
    gpu_report_ = {this->name(), this->rank(), info.uuid, gpu::driver()->free_mib(device_), info.memory_mib};
    if (!spec().model.empty())
      gpu_report_.needed_mib =
          role_memory(this->config(), workload_of(this->setup()), spec()).of(MemoryUse::Kind::device);
    this->self_->send(this->context_.rendezvous, gpu_report_);
    for (const std::string& warning : opened.warnings) warn(warning);
    if (!engine_.staging) return;

    BucketPool& pool = engine_.staging->pool();
    if (const std::string why = pool.use_device(device_); !why.empty()) {
      warn(fmt::format("another process cannot read the memory of GPU {}, so weights go through the host's: {}",
                       device_.index(), why));
    }
    this->event("device", -1,
                fmt::format("GPU {}, {}, with buckets in {} memory", device_.index(), info.name,
                            pool.has_gpu() ? "its" : "host"));
  }

  const RoleSpec& spec() const { return this->process().roles.at(this->name()); }
  /// Whether the workers of that role are threads of process 0.
  bool is_in_first_process(const RoleSpec& role) const {
    return !has_processes(role, !this->process().server().empty());
  }

  void join() {
    this->self_->send(this->context_.coordinator, Joined{this->name(), this->rank(), this->context_.incarnation});
  }
  void report_ready() {
    this->self_->send(this->context_.coordinator, Ready{this->name(), this->rank(), this->context_.incarnation});
  }

  void warn(std::string text) { this->event("warning", -1, std::move(text)); }

  /// Returns the memory of this worker's process.
  std::vector<Figure> memory_figures() const {
    std::vector<Figure> figures{{"memory_mib", std::round(resident_memory_mib())},
                                {"peak_memory_mib", std::round(peak_memory_mib())}};
    if (!device_.is_cpu()) figures.push_back({"device_memory_mib", std::round(gpu::driver()->memory(device_).now_mib)});
    return figures;
  }

  /// Logs the memory in use when the role has entered a state in which it holds other memory than before.
  void memory_event(std::string state, std::int64_t version) {
    this->event(std::move(state), version, "", memory_figures());
  }

  /// Gives back the memory that this worker no longer uses, so that another role can have it.
  void release_spare_memory() const {
    release_cached_memory();
    gpu::release_cached(device_);
  }

  /// Leaves this worker's cores to the other workers.
  void rest() {
    seat_.rest();
    this->waiting();
  }

  void between_layers() {
    if (this->process().halting.stop_requested()) throw Halted();
    seat_.work();
    this->pulse();
  }

  Engine engine_;
  CoreShare::Seat seat_;
  c10::Device device_ = c10::kCPU;
  GpuReport gpu_report_;
};

}  // namespace troupe
