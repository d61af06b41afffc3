// Consumes: its part of one step at a time, from the coordinator, as the groups arrive; under sft, held-out rows too.
// Produces: its share of a version every sync.every_steps, and of checkpoints; on rank 0, a report per step.
// Waits for: its first weights, then for groups, and for the other ranks. Never for a receiver or the disk.
// States: loading, resident, offloaded. With trainer.offload's parameters it is resident only within a step.

#include <limits>

#include <caf/send.hpp>

#include <troupe/actors/computing_role.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/config/derived.hpp>
#include <troupe/engine/train/trainer.hpp>
#include <troupe/kernels/gpu/group.hpp>

namespace troupe {
namespace {

// Roles that are busy at once share their host's cores by weight, and one that is busy alone uses all. Training a token
// costs about three times what sampling it does.
constexpr int core_weight = 3;

class TrainerRole : public ComputingRole<TrainerActor> {
 public:
  TrainerRole(const RoleActor& role, Engine engine, std::size_t slot)
      : ComputingRole(role, std::move(engine), slot, core_weight,
                      static_cast<int>(role.config().trainer.threads.value_or(0))),
        mesh_(config().trainer, rank()) {}

  Behavior start() {
    event("start");
    join();
    return loading();
  }

 private:
  Behavior loading() {
    return {
        [this](Load) { unless_interrupted([this] { load(); }); },
        [](const Batch&) -> caf::result<void> { return caf::skip(); },
        [](const Save&) -> caf::result<void> { return caf::skip(); },
        [](Work) -> caf::result<void> { return caf::skip(); },
        [this](Halt) { halt(); },
    };
  }

  Behavior resident() {
    memory_event("resident", trainer_->version());
    return {
        [](Load) { ensure(false, "a trainer loads once"); },
        [this](Batch& batch) { add(std::move(batch)); },
        [this](Save& save) { hand_over(save); },
        [this](Work) {
          take_turn();
          unless_interrupted([this] { work(); });
        },
        [this](Halt) { halt(); },
    };
  }

  Behavior offloaded() {
    release_spare_memory();
    memory_event("offloaded", trainer_->version());
    return {
        [](Load) { ensure(false, "a trainer loads once"); },
        [this](Batch& batch) {
          if (process().halting.stop_requested()) return;
          doing("onload");
          trainer_->onload();
          self_->become(resident());
          add(std::move(batch));
        },
        [this](Save& save) { hand_over(save); },
        [this](Work) { take_turn(); },
        [this](Halt) { halt(); },
    };
  }

  void add(Batch batch) {
    // This rank may have left the step before, which the other ranks have finished.
    if (process().halting.stop_requested()) return;
    seat_.work();
    publishes_ = batch.publish;
    trainer_->add(std::move(batch));
    request_turn();
  }

  void halt() {
    process().halting.request_stop();
    self_->send(context_.coordinator, Stopped{rank()});
  }

  /// After either interruption the weights are still those of the last whole step, which is what a checkpoint keeps.
  void unless_interrupted(const std::function<void()>& action) {
    try {
      action();
    } catch (const Halted&) {
      rest();
    } catch (const PeerError&) {
      give_up();
    }
  }

  void load() {
    event("loading");
    if (rank() == 0) {
      for (const std::string& warning : host_warnings(config())) warn(warning);
    }
    RankGroups groups{rank()};
    if (config().trainer.ranks > 1 && !is_in_first_process(spec()) && device_.is_cpu()) report_link();
    if (!device_.is_cpu()) {
      const auto hosts =
          gather_at_rendezvous(self_->system(), context_, {"hosts", rank(), config().trainer.ranks, host_name()});
      // One rank of each process is enough, and threads must not change the environment together.
      if (hosts.size() > 1 && (rank() == 0 || !is_in_first_process(spec()))) {
        confine_nccl(config(), std::ranges::count(hosts, hosts.front()) < std::ssize(hosts));
      }
      const Gather own{"buckets", rank(), config().trainer.ranks, engine_.staging->pool().has_gpu() ? "gpu" : "host"};
      all_have_gpu_buckets_ = !lists(gather_at_rendezvous(self_->system(), context_, own), "host");
    }
    groups.replicas =
        join_group(fmt::format("replicas of tensor-parallel rank {}", mesh_.tp_rank.index), mesh_.replica);
    groups.tp_group =
        join_group(fmt::format("tensor-parallel ranks of replica {}", mesh_.replica.index), mesh_.tp_rank);
    const auto name_of = [&](const char* kind, Cut which) {
      return fmt::format("{} {} of tensor-parallel rank {}", kind, which.index, mesh_.tp_rank.index);
    };
    groups.cp_group = join_group(name_of("batch", mesh_.batch), mesh_.cp_rank);
    groups.ep_group = join_group(name_of("expert replica", mesh_.expert_replica), mesh_.ep_rank);
    if (groups.ep_group) groups.expert_replicas = join_group(name_of("experts", mesh_.ep_rank), mesh_.expert_replica);
    seat_.work();
    const Trainer::Start start{setup().start.position.step, setup().start.updates, setup().end.step,
                               setup().start.critic_updates};
    trainer_ = std::make_shared<Trainer>(setup().model.spec, config(), start, std::move(groups), device_,
                                         setup().own.loss, setup().critic ? &setup().critic->spec : nullptr);
    trainer_->replay_from(process().recordings);
    seat_.rest();
    // This rank may relay the weights, since no rank changes its weights before all have theirs.
    const std::int64_t ticket = process().sinks.put(sink_for(trainer_->targets(), trainer_));
    self_->request(engine_.actor, caf::infinite, Pull{trainer_channel(rank() % mesh_.shares())}, ticket)
        .then(
            [this](Pulled) {
              self_->become(trainer_->is_offloaded() ? offloaded() : resident());
              report_ready();
            },
            ignore_error());
  }

  /// UCC does not tell its transports, but it has the same devices to choose from.
  void report_link() {
    const std::int64_t ranks = config().trainer.ranks, next = (rank() + 1) % ranks;
    const auto servers = gather_at_rendezvous(self_->system(), context_, {"all", rank(), ranks, process().server()});
    const auto& link =
        link_.emplace(link_worker_.emplace(process().ucx), servers.at(next), fmt::format("trainer {}", next));
    event("link", -1, fmt::format("gradients with trainer {} over {}", next, link.transports()));
  }

  std::unique_ptr<Collectives> join_group(const std::string& group, Cut place) {
    if (place.count == 1) return nullptr;
    const auto exchange = [this, group, place](const std::string& own) {
      return gather_at_rendezvous(self_->system(), context_, {group, place.index, place.count, own});
    };
    // A slower rank may compute for any length of time. If it stalls or is lost, or all are blocked, the coordinator
    // halts this one.
    constexpr double deadline = std::numeric_limits<double>::infinity();
    const GroupOptions options{
        static_cast<std::size_t>(place.index),
        static_cast<std::size_t>(place.count),
        exchange,
        process().ucx->devices(),
        deadline,
        process().halting.get_token(),
        [coordinator = context_.coordinator, own = rank()] { caf::anon_send(coordinator, Blocked{own}); },
        config().cluster.timeout_seconds};
    return device_.is_cpu() ? join_ucc_group(options) : gpu::join_group(options, device_);
  }

  void work() {
    between_layers();
    if (trainer_->has_work()) {
      doing("train", trainer_->version());
      if (!run_micro_batch()) return;
      request_turn();
      return;
    }
    if (trainer_->has_all_batches()) finish_step();
    rest();
  }

  /// A pass leaves the weights alone. So where it fails, as for want of memory, this role stays to hand them over.
  bool run_micro_batch() {
    try {
      trainer_->run_micro_batch([this] { between_layers(); });
      return true;
    } catch (const Halted&) {
      throw;
    } catch (const std::exception&) {
      give_up();
      return false;
    }
  }

  /// Reports the exception that is being handled.
  void give_up() {
    rest();
    process().halting.request_stop();
    Failed failed = failure_of(std::current_exception(), name(), rank(), context_.incarnation);
    failed.keeps_weights = true;
    self_->send(context_.coordinator, failed);
  }

  void finish_step() {
    // A slower rank on this host gets the cores meanwhile.
    seat_.rest();
    doing("sum gradients", trainer_->version());
    trainer_->reduce();
    doing("update", trainer_->version());
    seat_.work();
    if (const auto offered = streamed_.lock()) offered->revoke();
    StepReport report = trainer_->finish_step();
    if (lists(config().trainer.offload, "parameters")) {
      doing("offload");
      trainer_->offload();
      self_->become(offloaded());
    } else if (config().cluster.colocate) {
      release_spare_memory();
    }
    report.published = publishes_;
    if (report.published) {
      // Samplers that wait for this version have left their cores by now.
      seat_.work();
      doing("publish", trainer_->version());
      const double started = steady_seconds();
      publish_version();
      report.sync_seconds = steady_seconds() - started;
    }
    if (rank() == 0) self_->send(context_.coordinator, report);
  }

  /// Each rank has some rows to copy, sharded or not. A version that is streamed is not copied here.
  void publish_version() {
    const bool streams = streams_version(config(), engine_.staging->keeps(Channel::sampler, trainer_->version()));
    const TensorSources own = trainer_->weights().sources(sampler_dtype(config()), mesh_.replica);
    publish(Channel::sampler, streams, cut_for_ranks(setup().model.spec, own, config().rollout.tensor_parallel),
            config().trainer.ranks);
    if (streams) streamed_ = engine_.staging->find(Channel::sampler, trainer_->version());
  }

  /// Returns where a version is read from. All trainers have to give the same answer, so it goes by what all ranks
  /// have.
  Origin origin_for(Channel channel) const {
    if (device_.is_cpu() || trainer_->weights().is_offloaded()) return Origin::host;
    // A checkpoint is several times the model, and is on its way to the host.
    return channel == Channel::sampler && all_have_gpu_buckets_ ? Origin::gpu_buckets : Origin::gpu;
  }

  void publish(Channel channel, bool in_place, TensorSources tensors, std::int64_t sources) {
    Manifest manifest = engine_.staging->publish(channel, trainer_->version(),
                                                 in_place ? Snapshot::Kind::streamed : Snapshot::Kind::copied,
                                                 owned_by(trainer_, std::move(tensors)), origin_for(channel));
    self_->send(
        context_.tracker,
        Announce{std::move(manifest), peer(), static_cast<std::uint64_t>(rank()), static_cast<std::uint64_t>(sources)},
        caf::actor_cast<caf::actor>(engine_.actor));
  }

  void hand_over(Save& save) {
    if (save.state.position.step != trainer_->version()) {
      throw Error("it was stopped at step {} and trainer 0 at step {}, so neither can be saved", trainer_->version(),
                  save.state.position.step);
    }
    seat_.work();
    doing("save", trainer_->version());
    trainer_->check_weights();
    // The copies take the place of the activations, which are not needed between steps.
    release_cached_memory();
    TensorSources tensors;
    for (const Weights* weights : trainer_->targets())
      std::ranges::move(weights->sources(), std::back_inserter(tensors));
    publish(Channel::disk, save.in_place, std::move(tensors), mesh_.shares());
    // The original weights never change, so they need no copy, and are read only if the writer asks.
    if (keeps_original(config())) publish(Channel::base, true, trainer_->original(setup().base_dtype), mesh_.shares());
    rest();
    save.state.updates = trainer_->updates();
    save.state.critic_updates = trainer_->critic_updates();
    self_->send(context_.coordinator, save);
  }

  Mesh mesh_;
  /// This is the link that was reported. UCX would complain at the other end if it were closed while it is set up.
  std::optional<ucx::Worker> link_worker_;
  std::optional<ucx::Endpoint> link_;
  bool all_have_gpu_buckets_ = false, publishes_ = false;
  std::shared_ptr<Trainer> trainer_;
  /// This is a version that is read straight from the weights.
  std::weak_ptr<Snapshot> streamed_;
};

}  // namespace

TrainerActor spawn_trainer(caf::actor_system& system, const RoleContext& context, const Place& place,
                           const Engine& engine) {
  return spawn_role<TrainerRole>(system, context, place.role, place.rank, engine, place.slot);
}

}  // namespace troupe
