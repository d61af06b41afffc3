#pragma once

#include <memory>
#include <set>
#include <variant>

#include <troupe/engine/trajectory/records.hpp>
#include <troupe/engine/weights/lender.hpp>
#include <troupe/engine/weights/tracker.hpp>
#include <troupe/engine/weights/transfer.hpp>

namespace troupe {

/// A reader has finished with all that it has opened.
struct Release {
  std::string reader;

  TROUPE_WIRE(reader)
};

/// A role sends this to its engine, to get a newer version than the one that it names.
struct Pull {
  Channel channel = Channel::sampler;
  std::int64_t newer_than = -1;
  /// Whether the role wants the oldest such version, and not the newest.
  bool oldest = false;
  /// The buckets stay mapped, which makes the next version faster and counts as this process's memory too.
  bool keeps_mapped = false;
  /// From 0 up, the sink's base is this version. Only changes are asked for if the last link was TCP, or with the flag.
  std::int64_t base = -1;
  bool always_takes_changes = false;

  TROUPE_WIRE(channel, newer_than, oldest, keeps_mapped, base, always_takes_changes)
};

/// Lends the buckets of one role's versions to their readers, and fills that role's sinks with whole, verified
/// versions. If a relay fails it, it turns to the sources; if one of those does, it throws PeerError.
///
/// A relay reads its buckets back from its role's second copy of the weights, so it needs no further copy of the model.
/// The source's checksums go along, and cover the whole way. If a relay needs its copy for a newer version, its readers
/// turn to the sources too, which keep a version until they have finished.
///
/// Messages between two engines, and between an engine and the tracker, must keep their order.
class CheckpointEngine {
 public:
  using Message = std::variant<Open, Opened, Release, Route, Withdraw, Gone>;

  /// No call may come back into the engine.
  class Post {
   public:
    virtual ~Post() = default;
    virtual void to_tracker(std::variant<Seek, Whole> message) = 0;
    virtual void to_peer(const std::string& name, std::variant<Open, Opened, Release> message) = 0;
    /// The sink is the role's again.
    virtual void pulled(std::int64_t version) = 0;
    /// Asks for a call of work().
    virtual void wake() = 0;
    virtual void log(std::string name, std::int64_t version, std::string detail, std::vector<Figure> figures) = 0;
  };

  /// A holder that sends nothing for `timeout_seconds` has failed.
  CheckpointEngine(Peer self, std::shared_ptr<Staging> staging, std::shared_ptr<ucx::Context> context,
                   double timeout_seconds, Post& post);

  void pull(const Pull& order, std::shared_ptr<Sink> sink);
  void handle(Message message, double now);
  /// Moves at most one bucket in each direction. Returns false if it had nothing to read.
  bool work(double now);

  /// Returns what others may still be reading when this engine ends.
  std::shared_ptr<Lender> loans() const { return lender_; }

 private:
  void on(const Open& open);
  void on(Opened opened);
  void on(const Release& release);
  void on(Route route);
  void on(Withdraw withdraw);
  void on(const Gone& gone);

  void seek(std::int64_t newer_than, bool from_source);
  void ask_ahead();
  void ask(std::size_t holder, Transfer::Ask what);
  void release(const std::string& holder);
  void leave_holders();
  void lose_holder(const std::string& holder);
  void turn_to_source(const std::string& why);
  void finish();

  Peer self_;
  std::shared_ptr<Staging> staging_;
  double timeout_seconds_;
  Post& post_;
  std::shared_ptr<Lender> lender_;

  Links links_;
  Pull pull_;
  std::shared_ptr<Sink> sink_;
  std::unique_ptr<Transfer> transfer_;
  Route route_;
  /// These are the holders that the transfer has yet to finish with.
  std::set<std::string> holders_;
  std::int64_t attempt_ = 0;
  double now_ = 0, started_ = 0;
};

}  // namespace troupe
