// As a source:   consumes staged versions; lends the newest to any engine that asks, until that releases it.
// As a receiver: consumes the sinks of its process's roles; fills each over UCX with a whole, verified version.
// Waits for: a newer version, which the coordinator's watch covers; for the loader's disk; for each slice, with a
// deadline.

#include <deque>
#include <map>

#include <troupe/actors/role.hpp>

namespace troupe {
namespace {

constexpr double slice_deadline_seconds = 60;

class EngineRole : public Role<EngineActor> {
 public:
  static constexpr const char* name = "checkpoint_engine";

  // A weight of 0 is one core: copying and hashing are not threaded.
  EngineRole(Role role, LoaderActor loader)
      : Role(std::move(role)), loader_(std::move(loader)), worker_(process().ucx), seat_(process().cores, 0) {}

  Behavior start() {
    event("start");
    return {
        [this](Staged) { lend(); },
        [this](Release release) { loans_.erase(release.loan); },
        [this](Open request) { return open(request); },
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

  struct Lent {
    std::shared_ptr<Snapshot> snapshot;
    std::shared_ptr<Bucket> open_bucket;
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
      loans_.emplace(next_loan_, Lent{newest});
      borrower.promise.deliver(Loan{next_loan_++, newest->manifest(worker_)});
    }
  }

  caf::typed_response_promise<OpenBucket> open(Open request) {
    auto promise = self_->make_response_promise<OpenBucket>();
    auto hand_out = [this, request, promise](HeldBucket held) mutable {
      loans_.at(request.loan).open_bucket = std::move(held.hold);
      promise.deliver(std::move(held.location));
    };
    Lent& lent = loans_.at(request.loan);
    lent.open_bucket.reset();
    if (lent.snapshot->kind() == Snapshot::Kind::copied) {
      hand_out(lent.snapshot->open(request.bucket));
    } else {
      self_->request(loader_, caf::infinite, Read{request.bucket})
          .then([this, hand_out](Ticket ticket) mutable { hand_out(process().buckets.take(ticket.number)); },
                ignore_error());
    }
    return promise;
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
              if (receptions_.size() == 1) advance();
            },
            ignore_error());
  }

  /// One receiver after the other, so that the first can go on while the others still wait.
  void advance() {
    for (; !receptions_.empty(); receptions_.pop_front()) {
      Reception& reception = receptions_.front();
      if (const auto bucket = reception.transfer->next_bucket()) {
        self_->request(source(), caf::infinite, Open{reception.loan, *bucket})
            .then([this](const OpenBucket& opened) { pull(opened); }, ignore_error());
        return;
      }
      const std::int64_t version = reception.transfer->version();
      event("pulled", version, fmt::format("{} bytes", reception.transfer->bytes_pulled()));
      self_->send(source(), Release{reception.loan});
      reception.promise.deliver(Pulled{version});
    }
    seat_.rest();
  }

  void pull(const OpenBucket& bucket) {
    seat_.work();
    receptions_.front().transfer->pull(bucket);
    pulse();
    advance();
  }

  LoaderActor loader_;
  ucx::Worker worker_;
  CoreShare::Seat seat_;
  // Each has at most one entry per receiver, which asks again only after it has its answer.
  std::vector<Borrower> borrowers_;
  std::map<std::int64_t, Lent> loans_;
  std::deque<Reception> receptions_;
  std::int64_t next_loan_ = 0;
};

}  // namespace

EngineActor spawn_checkpoint_engine(caf::actor_system& system, const Cast& cast, const LoaderActor& loader) {
  return spawn_role<EngineRole>(system, cast, 0, loader);
}

}  // namespace troupe
