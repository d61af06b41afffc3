// Each role that sends or receives tensors has one, which reports in that role's name.
// As a holder:   consumes the role's published versions, and those that it receives; lends their buckets to readers.
// As a receiver: consumes the role's sinks; fills each over UCX with a whole, verified version.
// Waits for: a newer version and the holder's buckets, which the coordinator's watch covers; for each slice, at most
// cluster.timeout_seconds. If a relay fails it, it turns to the sources.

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
        [this](Route& route, const std::vector<caf::actor>& holders) { follow(std::move(route), holders); },
        [this](Opened& opened) { on_opened(std::move(opened)); },
        [this](const Gone& gone) {
          end_loan(gone.peer);
          if (holders_.contains(gone.peer)) lose_holder(gone.peer);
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
    if (holders_.empty() || !transfer_->has_work()) return seat_.rest();
    request_turn();
    const std::size_t holder = transfer_->holder(), buckets = transfer_->finished_buckets();
    try {
      transfer_->advance();
    } catch (const PeerError& error) {
      return turn_to_source(error.what());
    }
    if (transfer_->whole()) return finish();
    if (!reception_.pull.keeps_mapped && transfer_->finished_buckets() > buckets) links_.tidy();
    if (transfer_->holder() != holder) release(route_.holders[holder]);
    ask_ahead();
  }

  void end_loan(const std::string& reader) {
    readers_.erase(reader);
    // Another reader may have waited for its turn.
    request_turn();
    if (const auto served = lender_->release(reader)) {
      event("served", served->version, "to " + reader, {{"bytes", static_cast<double>(served->bytes)}});
    }
  }

  void seek(std::int64_t newer_than, bool from_source) {
    const bool relays = reception_.sink->read != nullptr;
    self_->send(cast_.tracker, Seek{peer(), reception_.pull.channel, newer_than, relays, from_source});
  }

  void follow(Route route, const std::vector<caf::actor>& holders) {
    route_ = std::move(route);
    // What has arrived of the same version stays, so that those who read from here can go on too.
    if (!transfer_ || transfer_->manifest().version != route_.manifest.version) {
      transfer_ = std::make_unique<Transfer>(route_.manifest, reception_.sink, *staging_, links_,
                                             config().cluster.timeout_seconds);
      reception_.started = steady_seconds();
      request_turn();
    }
    for (std::size_t i = 0; i < holders.size(); ++i) {
      if (!holders[i]) return lose_holder(route_.holders[i]);
      holders_.emplace(route_.holders[i], caf::actor_cast<EngineActor>(holders[i]));
      // Or the sources that are read last could have moved on by then.
      if (holders.size() > 1) ask(i, {no_bucket, 0});
    }
    transfer_->read_from(route_.holders);
    ask_ahead();
  }

  void ask_ahead() {
    while (const auto next = transfer_->next_to_open()) ask(transfer_->holder(), *next);
  }

  void ask(std::size_t holder, Transfer::Ask what) {
    self_->send(holders_.at(route_.holders[holder]), Open{peer().name, attempt_, route_.manifest.channel,
                                                          route_.manifest.version, what.bucket, what.finished});
  }

  void on_opened(Opened opened) {
    if (opened.attempt != attempt_) return;
    if (!opened.gone) {
      transfer_->opened(std::move(opened.bucket));
      return request_turn();
    }
    leave_holders();
    // A source keeps a version for a reader that has started on it, so a slow one gets its turn there.
    seek(route_.is_source ? route_.manifest.version : reception_.pull.newer_than, /*from_source=*/!route_.is_source);
  }

  void release(const std::string& holder) {
    self_->send(holders_.extract(holder).mapped(), Release{peer().name});
    // Its buckets may be freed now, and would take up memory for as long as they were mapped here.
    if (!reception_.pull.keeps_mapped) links_.unmap(holder);
  }

  void leave_holders() {
    transfer_->leave_holders();
    while (!holders_.empty()) release(std::string(holders_.begin()->first));
    ++attempt_;
  }

  void lose_holder(const std::string& holder) {
    turn_to_source(fmt::format("{} was lost while it sent version {}", holder, route_.manifest.version));
  }

  void turn_to_source(const std::string& why) {
    if (route_.is_source) throw PeerError("{}", why);
    event("rerouted", route_.manifest.version, why);
    leave_holders();
    seek(reception_.pull.newer_than, /*from_source=*/true);
  }

  void finish() {
    const Manifest& manifest = route_.manifest;
    double bytes = 0;
    for (const TensorInfo& tensor : manifest.tensors) bytes += static_cast<double>(tensor.bytes);
    const std::vector<std::string>& from = route_.holders;
    event("pulled", manifest.version, "from " + from.front() + (from.size() > 1 ? " to " + from.back() : ""),
          {{"bytes", bytes}, {"seconds", steady_seconds() - reception_.started}});
    leave_holders();
    transfer_.reset();
    links_.tidy();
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
  /// Those that the transfer has yet to finish with.
  std::map<std::string, EngineActor> holders_;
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
