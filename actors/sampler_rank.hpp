#pragma once

#include <troupe/actors/computing_role.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/rollout/sampler_ranks.hpp>
#include <troupe/engine/rollout/sampler_weights.hpp>
#include <troupe/kernels/gpu/group.hpp>

namespace troupe {

/// The base class of a sampler's tensor-parallel ranks. It holds a share of the weights, and a group with the others.
template <class Actor>
class SamplerRank : public ComputingRole<Actor> {
 protected:
  SamplerRank(RoleActor<Actor> role, Engine engine, std::size_t slot)
      : ComputingRole<Actor>(std::move(role), std::move(engine), slot, /*core_weight=*/1), sized_(this->config()) {
    std::tie(sampler_index_, tp_rank_.index) = sampler_of(sized_, this->spec().kind, this->rank());
    // A sampler that joins a running job is a single process.
    if (sampler_index_ >= sized_.rollout.workers) sized_.rollout.tensor_parallel = 1;
    tp_rank_.count = sized_.rollout.tensor_parallel;
  }

  /// Waits for the other ranks, if there are any. On GPUs, `then` gets each rank's share of its GPU.
  void meet_ranks(const std::function<void(const std::vector<GpuShare>&)>& then) {
    if (this->device_.is_cpu()) return unless_halted([&] { then(form_groups({})); });
    this->self_->request(this->context_.rendezvous, caf::infinite, AskShare{this->gpu_report_})
        .then([this, then](GpuShare own) { unless_halted([&] { then(form_groups({own})); }); }, this->ignore_error());
  }

  void make_weights() {
    weights_ = std::make_unique<SamplerWeights>(this->setup().model.spec, sized_, this->device_, tp_rank_);
  }

  void pull_any_frozen(const std::function<void()>& then) {
    if (!this->setup().model.spec.has_adapters()) return then();
    pull({Channel::frozen}, weights_->frozen_sink(), [then](std::int64_t) { then(); });
  }

  void pull(const Pull& order, const std::shared_ptr<Sink>& sink,
            const std::function<void(std::int64_t version)>& then) {
    // An open request would keep the actor alive.
    if (has_quit_) return;
    this->self_->request(this->engine_.actor, caf::infinite, order, this->process().sinks.put(sink))
        .then([this, then](Pulled pulled) { unless_halted([&] { then(pulled.version); }); }, this->ignore_error());
  }

  /// Runs `action`. Once the job stops, a rank that has lost the other ranks reports no failure.
  void unless_halted(const std::function<void()>& action) {
    try {
      action();
      return;
    } catch (const Halted&) {
      has_quit_ = true;
    } catch (const PeerError&) {
      if (!this->process().halting.stop_requested()) throw;
      has_quit_ = true;
    }
    this->self_->quit();
  }

  /// This is the run's config, with this sampler's own size.
  RunConfig sized_;
  std::int64_t sampler_index_ = 0;
  Cut tp_rank_;
  std::unique_ptr<SamplerWeights> weights_;
  /// This pointer is null for a sampler of one rank.
  std::unique_ptr<SamplerRanks> ranks_;

 private:
  /// Forms the group of the sampler's ranks. Takes this rank's share of its GPU, and returns the shares of all ranks.
  std::vector<GpuShare> form_groups(std::vector<GpuShare> shares) {
    if (tp_rank_.count == 1) return shares;
    const auto exchange = [this](const std::string& own) {
      const Gather gather{fmt::format("sampler {}", sampler_index_), tp_rank_.index, tp_rank_.count, own};
      return gather_at_rendezvous(this->self_->system(), this->context_, gather);
    };
    // The other ranks wait for the first rank for as long as it has no work.
    const GroupOptions options{static_cast<std::size_t>(tp_rank_.index),
                               static_cast<std::size_t>(tp_rank_.count),
                               exchange,
                               this->process().ucx->devices(),
                               tp_rank_.index == 0 ? sized_.run.stall_seconds / 2 : HUGE_VAL,
                               this->process().halting.get_token()};
    std::unique_ptr<Collectives> host = join_ucc_group(options), device;
    if (!shares.empty()) {
      const std::vector<std::string> hosts = exchange(host_name());
      confine_nccl(sized_, std::ranges::count(hosts, hosts.front()) < std::ssize(hosts));
      device = gpu::join_group(options, this->device_);
      const std::vector<std::string> all = exchange(wire::encode(shares.front()));
      shares.resize(all.size());
      std::ranges::transform(all, shares.begin(), wire::decode<GpuShare>);
    }
    ranks_ = std::make_unique<SamplerRanks>(std::move(host), std::move(device));
    return shares;
  }

  bool has_quit_ = false;
};

}  // namespace troupe
