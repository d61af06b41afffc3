// As a source:   consumes staged versions; lends the newest to any engine that asks, until that releases it.
// As a receiver: consumes the sinks of its process's roles; fills each over UCX with a whole, verified version.
// Waits for: a newer version, which the coordinator's watch covers, and for each slice, with a deadline.

#include <deque>
#include <map>

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

constexpr std::size_t bytes_per_turn = std::size_t{32} << 20;
constexpr double slice_deadline_seconds = 60;

class EngineRole : public Role<EngineActor> {
 public:
  static constexpr const char* name = "checkpoint_engine";

  // A weight of 0 is one core: copying and hashing are not threaded.
  explicit EngineRole(Role role) : Role(std::move(role)), worker_(process().ucx), seat_(process().cores, 0) {}

  Behavior start() {
    event("start");
    return {
        [this](Staged) { lend(); },
        [this](Release release) { loans_.erase(release.loan); },
        [this](Work) { advance(); },
        [this](Borrow borrow) {
          auto promise = self_->make_response_promise<Loan>();
          borrowers_.push_back({borrow.newer_than, promise});
          lend();
          return promise;
        },
        [this](Pull pull) {
          auto promise = self_->make_response_promise<Pulled>();
          receive(process().sinks.take(pull.sink_ticket), pull.newer_than, promise);
          return promise;
        },
    };
  }

 private:
  struct Borrower {
    std::int64_t newer_than;
    caf::typed_response_promise<Loan> promise;
  };

  struct Reception {
    OwnedSink sink;
    std::int64_t loan;
    std::unique_ptr<Transfer> transfer;
    caf::typed_response_promise<Pulled> promise;
  };

  void lend() {
    const std::shared_ptr<Snapshot> newest = process().staging.newest();
    if (!newest) return;
    for (Borrower& borrower : std::exchange(borrowers_, {})) {
      if (borrower.newer_than >= newest->version()) {
        borrowers_.push_back(std::move(borrower));
        continue;
      }
      loans_.emplace(next_loan_, newest);
      borrower.promise.deliver(Loan{next_loan_++, newest->manifest(worker_)});
    }
  }

  /// In one process every version is staged here.
  EngineActor source() const { return self_; }

  void receive(const OwnedSink& sink, std::int64_t newer_than, const caf::typed_response_promise<Pulled>& promise) {
    self_->request(source(), caf::infinite, Borrow{newer_than})
        .then(
            [this, sink, promise](Loan& loan) {
              receptions_.push_back({sink, loan.id,
                                     std::make_unique<Transfer>(worker_, std::move(loan.manifest),
                                                                consumer_for(sink.sink), slice_deadline_seconds),
                                     promise});
              request_turn();
            },
            ignore_error());
  }

  /// One receiver after the other, so that the first can go on while the others still wait.
  void advance() {
    take_turn();
    seat_.work();
    if (Reception& reception = receptions_.front(); reception.transfer->advance(bytes_per_turn)) {
      const std::int64_t version = reception.transfer->version();
      event("pulled", version, fmt::format("{} bytes", reception.transfer->bytes_pulled()));
      self_->send(source(), Release{reception.loan});
      reception.promise.deliver(Pulled{version});
      receptions_.pop_front();
    }
    pulse();
    if (receptions_.empty()) {
      seat_.rest();
    } else {
      request_turn();
    }
  }

  ucx::Worker worker_;
  CoreShare::Seat seat_;
  // Each has at most one entry per receiver, which asks again only after it has its answer.
  std::vector<Borrower> borrowers_;
  std::map<std::int64_t, std::shared_ptr<Snapshot>> loans_;
  std::deque<Reception> receptions_;
  std::int64_t next_loan_ = 0;
};

}  // namespace

EngineActor spawn_checkpoint_engine(caf::actor_system& system, const Cast& cast) {
  return spawn_role<EngineRole>(system, cast, 0);
}

}  // namespace troupe
