#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <variant>

#include <troupe/engine/checkpoint/held_out_score.hpp>
#include <troupe/engine/schedule/batch_balancer.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/schedule/membership.hpp>
#include <troupe/engine/trajectory/records.hpp>
#include <troupe/engine/weights/routes.hpp>

namespace troupe {

/// Takes a run from a checkpoint to its end, to a stop, or to the loss of a trainer. It admits prompts within the
/// staleness bound, deals batches, orders checkpoints, and says which versions stay on offer. Samplers may come and go.
///
/// Messages from one trainer must keep their order. Any others may overtake each other, and all may come twice.
class Coordinator {
 public:
  using Message = std::variant<Joined, Ready, Pulse, Blocked, Group, StepReport, Save, Saved, Stopped, Failed, Halt>;

  /// No call may come back into the coordinator.
  class Post {
   public:
    virtual ~Post() = default;
    virtual void to_sampler(std::int64_t rank, std::variant<Task, Cancel, Published> message) = 0;
    virtual void to_trainer(std::int64_t rank, std::variant<Load, Batch, Save, Halt> message) = 0;
    virtual void to_writer(Save save) = 0;
    virtual void to_tracker(Retain retain) = 0;
    /// An event has no time yet, and no host unless it is about a failure.
    virtual void to_monitor(std::variant<Event, StepRecord, HeldOutRecord, Status> message) = 0;
    /// A Failed is a sampler to replace. Nothing follows the Outcome.
    virtual void to_owner(std::variant<Failed, Stopping, Outcome> message) = 0;
  };

  /// What it refers to must outlive the coordinator.
  struct Run {
    const RunConfig& config;
    const Dataset &train, &held_out;
    CheckpointState start;
    /// The last version whose held-out prompts are scored.
    std::int64_t validated_step = -1;
    /// The workers are processes, which can be replaced.
    bool supervised = false;
    BestVersion best;
    /// It only scores the held-out prompts: no trainer loads, and nothing is saved.
    bool evaluates = false;
    OwnParts own;
    /// The steps that were best while the held-out prompts, or how they are scored, were others.
    std::vector<std::int64_t> earlier_bests;
  };

  static constexpr double tick_seconds = 0.25;

  Coordinator(Run run, Post& post, double now);

  void handle(Message message, double now);
  /// Call it every tick_seconds.
  void tick(double now);

  const Ledger& ledger() const { return ledger_; }

 private:
  enum class Phase : std::uint8_t { loading, running, stopping, ended };

  /// The checkpoint that was ordered last, until it is written.
  struct Saving {
    Save order;
    /// The writer has it once there are none.
    std::set<std::int64_t> awaited_shares;
  };

  void on(const Joined& joined);
  void on(const Ready& ready);
  void on(Pulse pulse);
  void on(Group group);
  void on(StepReport report);
  void on(const Save& save);
  void on(Saved saved);

  /// Does whatever has become possible.
  void advance();
  void train();
  void conclude();
  /// Starts the pass of this version, unless it has had one.
  void validate(std::int64_t version);
  bool is_due_for_validation(std::int64_t version) const;
  void load_trainers();
  void save(Save order);
  void retain_versions();
  double elapsed() const;
  void log(std::string name, std::int64_t version, std::string detail);

  // These are in coordinator_failures.cpp.
  void on(Blocked blocked);
  void on(Stopped stopped);
  void on(const Failed& failed);
  void on(Halt halt);
  void act_on(const Failed& failed);
  void reissue(std::vector<Ledger::Reissue> reissues, std::string_view why);
  /// Throws if the run cannot go on.
  void watch_for_stall();
  /// The first cause is the one that the run ends with.
  void note(const Failed& failed);
  void stop(bool with_checkpoint);
  void wind_down();
  void finish();

  Run run_;
  const RunConfig& config_;
  Post& post_;
  Membership members_;
  Ledger ledger_;
  BatchBalancer balancer_;
  /// The first trainers, which have a checkpoint between them.
  std::int64_t savers_;

  Phase phase_ = Phase::loading;
  bool trainers_loading_ = false, save_due_ = false, final_ordered_ = false, saves_at_stop_ = false;
  bool has_lost_trainer_ = false;
  std::optional<Saving> saving_;
  std::int64_t next_save_ = 0, tokens_sampled_ = 0, skipped_in_a_row_ = 0;
  /// Savers that have not answered the order to halt.
  std::set<std::int64_t> halting_;
  /// By when they are acted on.
  std::deque<std::pair<double, Failed>> consequences_;
  std::map<std::int64_t, double> blocked_at_;
  double now_, ticked_at_, progress_at_, step_started_ = 0, halted_at_ = 0;
  std::optional<double> started_;
  /// When a stall last had the awaited groups issued again.
  std::optional<double> stalled_at_;
  Outcome outcome_;
};

}  // namespace troupe
