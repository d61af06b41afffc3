// A further tensor-parallel rank of a sampler. The coordinator does not know it, and it is replaced with its sampler.
// Consumes: the first rank's orders, over their group; its own share of each version that the first has it pull.
// Produces: its terms of each step's sums, and its part of the logits.
// Waits for: the next order, for any length of time.

#include <troupe/actors/sampler_rank.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/models/cache/kv_cache.hpp>

namespace troupe {
namespace {

using FollowerActor = caf::typed_actor<caf::reacts_to<Work>>;

class FollowerRole : public SamplerRank<FollowerActor> {
 public:
  FollowerRole(RoleActor role, Engine engine, std::size_t slot)
      : SamplerRank(std::move(role), std::move(engine), slot) {}

  Behavior start() {
    event("start");
    meet_ranks([this](const std::vector<GpuShare>&) { request_turn(); });
    return {[this](Work) {
      take_turn();
      unless_halted([this] {
        seat_.rest();
        obey(ranks_->receive(pulled_));
      });
    }};
  }

 private:
  void obey(const RankOrder& order) {
    using Kind = RankOrder::Kind;
    switch (order.kind) {
      case Kind::report:
        break;
      case Kind::begin:
        size_ = {order.pages, order.states};
        sized_.rollout.update_in_place = order.updates_in_place;
        make_weights();
        return pull_any_frozen([this] { request_turn(); });
      case Kind::pull:
        pulled_ = -1;
        pull(order.pull, weights_->shadow_sink(), [this](std::int64_t version) { pulled_ = version; });
        break;
      case Kind::swap:
        weights_->swap();
        event("swapped", pulled_, "", memory_figures());
        break;
      case Kind::onload:
        weights_->onload();
        break;
      case Kind::offload:
        weights_->offload();
        if (lists(config().rollout.offload, "kv_cache")) cache_.reset();
        release_spare_memory();
        break;
      case Kind::step:
        step(order);
    }
    request_turn();
  }

  void step(const RankOrder& order) {
    const Parameters& weights = weights_->serving();
    seat_.work();
    if (!cache_) cache_ = std::make_unique<KvCache>(weights.spec().state, size_, weights.options());
    cache_->extend(weights, order.input(), order.batch(),
                   {.between_layers = [this] { seat_.work(); }, .tp_group = &ranks_->tp_group()});
    gpu::synchronize(device_);
  }

  CacheSize size_;
  std::unique_ptr<KvCache> cache_;
  /// This is the version of the latest pull, or -1 until that has come.
  std::int64_t pulled_ = -1;
};

}  // namespace

caf::actor spawn_follower(caf::actor_system& system, const RoleContext& context, const Place& place,
                          const Engine& engine) {
  return caf::actor_cast<caf::actor>(
      spawn_role<FollowerRole>(system, context, place.role, place.rank, engine, place.slot));
}

}  // namespace troupe
