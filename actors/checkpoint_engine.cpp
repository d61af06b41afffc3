// Each role that sends or receives tensors has one, which reports in that role's name.
// As a holder:   consumes the role's published versions, and those that it receives; lends their buckets to readers.
// As a receiver: consumes the role's sinks; fills each over UCX with a whole, verified version.
// Waits for: a newer version and the holder's buckets, which the coordinator's watch covers; for each slice, at most
// cluster.timeout_seconds. If a relay fails it, it turns to the source.

#include <map>
#include <optional>

#include <troupe/actors/role.hpp>
#include <troupe/engine/weights/transfer.hpp>

namespace troupe {
namespace {

class EngineRole : public Role<EngineActor> {
 public:
  EngineRole(Role role, std::shared_ptr<Staging> staging)
      : Role(std::move(role)),
        staging_(std::move(staging)),
        lender_(std::make_shared<Lender>(*staging_)),
        seat_(process().cores, 1),
        links_(process().ucx, process().server(), [this](const std::string& holder, const std::string& transports) {
          event("link", -1, fmt::format("weights from {} over {}", holder, transports));
        }) {
    process().kept.put(staging_);
    process().kept.put(lender_);
  }

  Behavior start() {
    self_->send(cast_.monitor, make_event("start", "checkpoint_engine", rank(), -1, "of " + peer().name));
    return {
        [this](const Open& open) {
          readers_[open.reader] = sender<EngineActor>();
          lender_->ask(open);
          request_turn();
        },
        [this](const Release& release) { end_loan(release.reader); },
        [this](Withdraw withdraw) { staging_->withdraw(withdraw.channel, withdraw.version); },
        [this](Pull pull) {
          ensure(!reception_.sink, "a role pulls one version at a time");
          reception_ = {pull, process().sinks.take(pull.sink_ticket), self_->make_response_promise<Pulled>()};
          seek(pull.newer_than, /*from_source=*/false);
          return reception_.promise;
        },
        [this](Route& route, const caf::actor& holder) { follow(std::move(route), holder); },
        [this](Opened& opened) { on_opened(std::move(opened)); },
        [this](const Gone& gone) {
          end_loan(gone.peer);
          if (holder_ && route_.holder == gone.peer) lose_holder();
          links_.drop(gone.peer);
        },
        [this](Work) {
          take_turn();
          work();
        },
    };
  }

 private:
  struct Reception {
    Pull pull;
    std::shared_ptr<Sink> sink;
    caf::typed_response_promise<Pulled> promise;
    double started = 0;
  };

  /// A bucket at most, in each direction.
  void work() {
    seat_.work();
    while (auto answer = lender_->next_answer()) self_->send(readers_.at(answer->first), std::move(answer->second));
    pulse();
    if (!holder_ || !transfer_->has_work()) return seat_.rest();
    request_turn();
    try {
      transfer_->advance();
    } catch (const PeerError& error) {
      return turn_to_source(error.what());
    }
    if (transfer_->whole()) return finish();
    ask_ahead();
  }

  void end_loan(const std::string& reader) {
    readers_.erase(reader);
    if (const auto served = lender_->release(reader)) {
      event("served", served->version, "to " + reader, {{"bytes", static_cast<double>(served->bytes)}});
    }
  }

  void seek(std::int64_t newer_than, bool from_source) {
    const bool relays = reception_.sink->read != nullptr;
    self_->send(cast_.tracker, Seek{peer(), reception_.pull.channel, newer_than, relays, from_source});
  }

  void follow(Route route, const caf::actor& holder) {
    route_ = std::move(route);
    // What has arrived of the same version stays, so that those who read from here can go on too.
    if (!transfer_ || transfer_->manifest().version != route_.manifest.version) {
      transfer_ = std::make_unique<Transfer>(route_.manifest, reception_.sink, *staging_, links_,
                                             config().cluster.timeout_seconds);
      reception_.started = steady_seconds();
      request_turn();
    }
    holder_ = caf::actor_cast<EngineActor>(holder);
    if (!holder_) return lose_holder();
    transfer_->read_from(route_.holder);
    ask_ahead();
  }

  void ask_ahead() {
    while (const auto bucket = transfer_->next_to_open()) {
      self_->send(holder_, Open{peer().name, attempt_, route_.manifest.channel, route_.manifest.version, *bucket,
                                transfer_->finished_buckets()});
    }
  }

  void on_opened(Opened opened) {
    if (opened.attempt != attempt_) return;
    if (!opened.gone) {
      transfer_->opened(std::move(opened.bucket));
      return request_turn();
    }
    leave_holder();
    // A source keeps a version for a reader that has started on it, so a slow one gets its turn there.
    seek(route_.is_source ? route_.manifest.version : reception_.pull.newer_than, /*from_source=*/!route_.is_source);
  }

  void leave_holder() {
    transfer_->leave_holder();
    if (holder_) self_->send(std::exchange(holder_, nullptr), Release{peer().name});
    ++attempt_;
  }

  void lose_holder() {
    turn_to_source(fmt::format("{} was lost while it sent version {}", route_.holder, route_.manifest.version));
  }

  void turn_to_source(const std::string& why) {
    if (route_.is_source) throw PeerError("{}", why);
    event("rerouted", route_.manifest.version, why);
    leave_holder();
    seek(reception_.pull.newer_than, /*from_source=*/true);
  }

  void finish() {
    const Manifest& manifest = route_.manifest;
    double bytes = 0;
    for (const TensorInfo& tensor : manifest.tensors) bytes += static_cast<double>(tensor.bytes);
    event("pulled", manifest.version, "from " + route_.holder,
          {{"bytes", bytes}, {"seconds", steady_seconds() - reception_.started}});
    leave_holder();
    transfer_.reset();
    links_.tidy();
    // These buckets are freed now, and would take up memory for as long as they were mapped here.
    if (manifest.channel != Channel::sampler) links_.drop(route_.holder);
    self_->send(cast_.tracker, Whole{peer().name, manifest.channel, manifest.version});
    std::exchange(reception_, {}).promise.deliver(Pulled{manifest.version});
  }

  std::shared_ptr<Staging> staging_;
  std::shared_ptr<Lender> lender_;
  std::map<std::string, EngineActor> readers_;
  CoreShare::Seat seat_;

  Links links_;
  Reception reception_;
  std::unique_ptr<Transfer> transfer_;
  Route route_;
  /// Set while the transfer reads from it.
  EngineActor holder_;
  std::int64_t attempt_ = 0;
};

}  // namespace

Engine spawn_checkpoint_engine(caf::actor_system& system, const Cast& cast, const std::string& role,
                               std::int64_t rank) {
  const Process& process = *cast.process;
  const auto bucket_bytes = static_cast<std::size_t>(process.setup->config.sync.bucket_mib * (1 << 20));
  auto staging = std::make_shared<Staging>(std::make_shared<BucketPool>(process.ucx, process.server(), bucket_bytes));
  return {spawn_role<EngineRole>(system, cast, role, rank, staging), staging};
}

}  // namespace troupe
