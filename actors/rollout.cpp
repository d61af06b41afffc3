// Consumes: tasks, and the gateway's calls for them; versions, which the checkpoint engine puts into a shadow copy.
// Produces: finished groups for the coordinator, or in a run of episodes the answers to those calls.
// Waits for: on a GPU, first its share of the memory; then a task, a call, or the version that its next task needs.
// States: loading, generating, offloaded. With rollout.offload it is offloaded whenever it has no task that can run.

#include <limits>
#include <optional>
#include <thread>

#include <troupe/actors/sampler_rank.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/memory/sizing.hpp>
#include <troupe/engine/rollout/kv_budget.hpp>
#include <troupe/engine/rollout/sampler.hpp>

namespace troupe {
namespace {

class RolloutRole : public SamplerRank<RolloutActor> {
 public:
  RolloutRole(RoleActor role, Engine engine, std::size_t slot)
      : SamplerRank(std::move(role), std::move(engine), slot) {}

  Behavior start() {
    event("start");
    meet_ranks([this](const std::vector<GpuShare>& shares) {
      if (!shares.empty()) size_for(shares);
      begin();
    });
    return loading();
  }

 private:
  using Order = RankOrder::Kind;

  void tell(const RankOrder& order) {
    if (ranks_) unless_halted([&] { ranks_->send(order); });
  }

  bool offloads() const { return !config().rollout.offload.empty(); }

  /// All ranks get the size that the fullest of their GPUs allows.
  void size_for(std::vector<GpuShare> shares) {
    const Workload workload = workload_of(setup());
    for (GpuShare& share : shares) {
      // The trainers of an evaluation never load.
      if (setup().evaluates) share.trainers = 0;
      sized_.rollout.update_in_place = sized_for(sized_, workload, share).rollout.update_in_place;
    }
    // The ranks of a split sampler take what its fullest GPU allows.
    const GpuShare share = std::ranges::min(
        shares, {}, [&](const GpuShare& one) { return sized_for(sized_, workload, one).rollout.kv_cache_mib; });
    sized_ = sized_for(sized_, workload, share);
    event("sized", -1, "",
          {{"free_mib", std::round(share.free_mib)},
           {"kv_cache_mib", sized_.rollout.kv_cache_mib},
           {"max_sequences", static_cast<double>(sized_.rollout.max_sequences)},
           {"update_in_place", sized_.rollout.update_in_place.value_or(false) ? 1.0 : 0.0}});
    const std::string warning = few_in_flight_warning(sized_);
    if (!warning.empty() && rank() == 0 && !setup().evaluates) warn(warning);
    sized_ = limited_to_work(std::move(sized_), workload);
  }

  void begin() {
    const Model& model = setup().model;
    const CacheSize cache = cache_size(model.spec, sized_, setup().prompts.longest_of_all(), setup().max_episodes > 0);
    sampler_ = std::make_unique<Sampler>(model, sized_, cache, setup().max_episodes);
    tell({Order::begin, cache.pages, cache.states, updates_in_place(sized_)});
    if (const RecordingSize size = recording_size(config(), workload_of(setup()), host_memory_mib());
        size.rows > 0 && !setup().evaluates)
      sampler_->record_into(process().recordings, size);
    make_weights();
    // In one process the trainers wait for the first token, so only a sampler that is added later finds them at work.
    if (!offloads()) record_graphs(/*trainers_wait=*/rank() < config().rollout.workers);
    pull_any_frozen([this] { join(); });
    weights_->populate();
  }

  /// Recording could make a trainer in this process run out of memory, so the sampler then does without graphs.
  void record_graphs(bool trainers_wait) {
    const bool shares_process = is_in_first_process(spec()) && is_in_first_process(process().roles.at(trainer_role));
    if (device_.is_cpu() || ranks_ || (shares_process && !trainers_wait)) return;
    if (sampler_->record_graphs(weights_->copies()) || std::exchange(warned_of_graphs_, true)) return;
    warn("the GPU has no memory left for CUDA graphs, so decoding is slower. Lower rollout.kv_cache_mib");
  }

  Behavior loading() {
    event("loading");
    return {
        [](const Task&) -> caf::result<void> { return caf::skip(); },
        [](const Generate&) {},
        [](const Forget&) {},
        [](Cancel) -> caf::result<void> { return caf::skip(); },
        [this](Published published) { learn(published); },
        [this](Work) {
          take_turn();
          swap_if_free();
          if (held_version_ < 0) return;
          self_->become(offloads() ? offloaded() : generating());
          report_ready();
        },
    };
  }

  Behavior generating() {
    is_offloaded_ = false;
    if (offloads()) doing("onload");
    tell({Order::onload});
    weights_->onload();
    // What was offloaded has come back at other addresses.
    if (offloads()) record_graphs(/*trainers_wait=*/config().cluster.colocate);
    memory_event("generating", sampler_->scheduler().version());
    return serving([this] { unless_halted([this] { decode(); }); });
  }

  Behavior offloaded() {
    is_offloaded_ = true;
    doing("offload");
    tell({Order::offload});
    weights_->offload();
    if (lists(config().rollout.offload, "kv_cache")) sampler_->release_cache();
    release_spare_memory();
    // The other ranks take this order once they have offloaded too.
    tell({Order::report});
    waiting();
    memory_event("offloaded", sampler_->scheduler().version());
    return serving([this] {
      if (!sampler_->scheduler().has_work()) return;
      request_turn();
      self_->become(generating());
    });
  }

  /// Tasks and versions are taken alike in both states.
  Behavior serving(const std::function<void()>& work) {
    return {
        [this](Task& task) {
          sampler_->scheduler().submit(std::move(task));
          request_turn();
        },
        [this](Generate& call) {
          sampler_->scheduler().submit(std::move(call));
          request_turn();
        },
        [this](const Forget& forget) {
          sampler_->scheduler().forget(forget);
          request_turn();
        },
        [this](Cancel cancel) {
          sampler_->scheduler().cancel(cancel.task);
          if (context_.gateway) {
            offload_if_idle();
            self_->send(context_.gateway, Hosting{cancel.task, /*has_ended=*/true});
          }

          request_turn();
        },
        [this](Published published) { learn(published); },
        [this, work](Work) {
          take_turn();
          swap_if_free();
          pull_if_wanted();
          work();
        },
    };
  }

  void learn(Published published) {
    sampler_->scheduler().published(published.version);
    pull_if_wanted();
  }

  void pull_if_wanted() {
    const auto want = sampler_->scheduler().next_pull();
    if (!want) return;
    // The loader's buckets are not used again.
    const bool keeps_mapped = held_version_ >= 0 && !lists(config().rollout.offload, "parameters");
    // In float32, a step changes nearly every weight.
    const bool takes_changes = config().rollout.dtype != "float32" && config().sync.delta != false;
    pull_on_all_ranks({Channel::sampler, want->newer_than, want->oldest, keeps_mapped,
                       takes_changes ? held_version_ : -1, config().sync.delta == true});
  }

  void pull_on_all_ranks(const Pull& order) {
    tell({.kind = Order::pull, .pull = pulling_ = order});
    pull(order, weights_->shadow_sink(), [this](std::int64_t version) {
      pulled_ = version;
      request_turn();
    });
  }

  /// A version has arrived once all ranks have it. If a newer one has reached some of them, all get that.
  void await_ranks(std::int64_t own) {
    std::vector<std::int64_t> versions = ranks_ ? ranks_->send({Order::report}) : std::vector<std::int64_t>();
    versions.push_back(own);
    const auto [oldest, newest] = std::ranges::minmax(versions);
    if (oldest < 0) {
      if (!sampler_->scheduler().has_work() || sampler_->scheduler().version() < 0)
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      return request_turn();
    }
    pulled_.reset();
    if (oldest == newest) return sampler_->scheduler().arrived(newest);
    pulling_.newer_than = newest - 1;
    pull_on_all_ranks(pulling_);
  }

  void swap_if_free() {
    if (const auto own = pulled_) unless_halted([&, version = *own] { await_ranks(version); });
    const std::optional<std::int64_t> shadow = sampler_->scheduler().shadow();
    if (!shadow || !sampler_->scheduler().can_swap()) return;
    const double started = steady_seconds();
    tell({Order::swap});
    weights_->swap();
    sampler_->scheduler().swapped(held_version_ = *shadow);
    pull_if_wanted();
    event("swapped", held_version_, "",
          {{"pause_seconds", steady_seconds() - started},
           {"decode_step_seconds", step_seconds_},
           {"reused_prompt_share", sampler_->scheduler().reused_share()},
           {"peak_memory_mib", std::round(peak_memory_mib())}});
  }

  void decode() {
    for (const std::int64_t task : sampler_->scheduler().host()) self_->send(context_.gateway, Hosting{task});
    const std::int64_t before = sampler_->tokens_drawn();
    const double started = steady_seconds();
    between_layers();
    const auto at_work = [this] {
      doing("sample", sampler_->scheduler().version());
      between_layers();
    };
    auto complete = sampler_->step(weights_->serving(), at_work, ranks_.get());

    if (!complete) {
      pass_on({});
      return rest();
    }
    step_seconds_ = steady_seconds() - started;
    if (before == 0 && sampler_->tokens_drawn() > 0) event("first_token");
    pulse(sampler_->tokens_drawn() - before);
    if (sampler_->scheduler().evictions() > 0 && !std::exchange(warned_of_evictions_, true)) {
      warn(
          fmt::format("the KV cache of {} MiB is full, so sequences are evicted and computed again. Raise "
                      "rollout.kv_cache_mib, or lower rollout.max_sequences",
                      sized_.rollout.kv_cache_mib));
    }
    for (Generated& answer : sampler_->scheduler().collect_calls()) self_->send(context_.gateway, std::move(answer));
    pass_on(std::move(*complete));
    request_turn();
  }

  /// Offloads the sampler if it is idle. Call it before the last groups leave, since a trainer on the same device
  /// starts once those are scored.
  void offload_if_idle() {
    if (offloads() && !is_offloaded_ && !sampler_->scheduler().has_work()) self_->become(offloaded());
  }

  void pass_on(std::vector<Group> complete) {
    offload_if_idle();
    for (Group& group : complete) self_->send(context_.coordinator, std::move(group));
  }

  /// `held_version_` was last swapped in. `pulled_` has come to this rank, but perhaps not to the others.
  std::int64_t held_version_ = -1;
  std::optional<std::int64_t> pulled_;
  Pull pulling_;
  /// The sampler is made before the role joins, and so before any message needs it.
  std::unique_ptr<Sampler> sampler_;
  bool is_offloaded_ = false, warned_of_evictions_ = false, warned_of_graphs_ = false;
  /// This is how long the latest step took.
  double step_seconds_ = std::numeric_limits<double>::quiet_NaN();
};

}  // namespace

RolloutActor spawn_rollout(caf::actor_system& system, const RoleContext& context, const Place& place,
                           const Engine& engine) {
  return spawn_role<RolloutRole>(system, context, place.role, place.rank, engine, place.slot);
}

}  // namespace troupe
