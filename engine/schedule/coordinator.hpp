#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <variant>

#include <troupe/engine/schedule/batch_balancer.hpp>
#include <troupe/engine/schedule/held_out_passes.hpp>
#include <troupe/engine/schedule/ledger.hpp>
#include <troupe/engine/schedule/membership.hpp>
#include <troupe/engine/schedule/pipeline.hpp>
#include <troupe/engine/sources/task_feed.hpp>
#include <troupe/engine/trajectory/records.hpp>
#include <troupe/engine/trajectory/run_event.hpp>
#include <troupe/engine/weights/routes.hpp>

namespace troupe {

/// Takes a run from a checkpoint to its end, to a stop, or to the loss of a trainer. advance() is its loop: it admits
/// tasks, sends their groups through the pipeline, hands batches to the trainers and orders checkpoints. It also says
/// which versions stay on offer. All workers but the trainers may come and go.
///
/// Messages from one trainer must keep their order. Any others may overtake each other, and all but an Answered, a
/// Wished and a RunEvent may come twice.
class Coordinator {
 public:
  using Message = std::variant<Joined, Ready, Pulse, Blocked, Group, Picks, Answered, Wished, RunEvent, StepReport,
                               Save, Saved, Stopped, Failed, Halt>;

  /// No call may come back into the coordinator.
  class Post {
   public:
    virtual ~Post() = default;
    virtual void to_sampler(std::int64_t rank, std::variant<Task, Cancel, Published> message) = 0;
    virtual void to_trainer(std::int64_t rank, std::variant<Load, Batch, Save, Halt> message) = 0;
    /// Sends a message to the reward, or to a source, a stage or a listener.
    virtual void to_worker(const std::string& role, std::int64_t rank,
                           std::variant<Group, PickCall, RunEvent> message) = 0;
    virtual void to_writer(Save save) = 0;
    virtual void to_tracker(Retain retain) = 0;
    /// An event has no time yet, and no host unless it is about a failure. If the job has listeners, the line of each
    /// step and pass has to come back as a RunEvent.
    virtual void to_monitor(std::variant<Event, StepRecord, HeldOutRecord, Status> message) = 0;
    /// A Failed is a worker to replace. Nothing follows the Outcome.
    virtual void to_owner(std::variant<Failed, Wished, Stopping, Outcome> message) = 0;
  };

  /// What it refers to must outlive the coordinator.
  struct Run {
    const RunConfig& config;
    const Dataset &train, &held_out;
    CheckpointState start;
    HeldOutPasses::Past validated;
    /// The job can start processes.
    bool supervised = false;
    /// It only scores the held-out prompts: nothing is trained or saved.
    bool evaluates = false;
    OwnParts own;
    /// These are the steps that were best while the held-out prompts, or how they are scored, were others.
    std::vector<std::int64_t> earlier_bests;
    bool has_reward = true;
    /// It is set if the job has a source of its own.
    std::optional<PickReader> picks;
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
    /// The writer gets the order once no share is awaited.
    std::set<std::int64_t> awaited_shares;
  };

  void on(const Joined& joined);
  void on(const Ready& ready);
  void on(Pulse pulse);
  void on(Group group);
  void on(Picks picks);
  void on(const Answered& answer);
  void on(Wished wished) { post_.to_owner(wished); }
  void on(const RunEvent& line);
  void on(StepReport report);
  void on(const Save& save);
  void on(Saved saved);

  /// Does whatever has become possible.
  void advance();
  /// Returns whether the run has begun, which it does once the workers that it needs first are there.
  bool begin();
  /// Moves the tasks that the ledger admits into the pipeline, and asks a program's source for their prompts.
  void admit();
  /// Moves the groups that have left the pipeline to the ledger or to their pass. Returns false if there were none.
  bool collect();
  /// Orders the checkpoint that is due. Returns false if the next step has to wait for one.
  bool checkpoint();
  void train();
  void hand_out(Batch batch);
  void conclude();
  /// Starts the pass of this version, unless it has had one.
  void validate(std::int64_t version);
  void finish_passes();
  void send(const std::string& role, std::int64_t rank, Pipeline::Order order);
  /// Has the monitor log a step or a pass.
  void record(std::variant<Event, StepRecord, HeldOutRecord, Status> content);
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
  /// Whether the job goes on with a new worker in place of the one that has failed.
  bool is_replaced(const Failed& failed) const;
  bool has_kind(const Failed& failed, RoleKind kind) const;
  void reissued(const std::vector<std::string>& texts);
  std::string waiting_for() const;
  /// Throws if the run cannot go on.
  void watch_for_stall();
  /// Notes a failure. The run ends with the first cause that is noted.
  void note(const Failed& failed);
  /// Ends the run for a reason of the coordinator's own, after a checkpoint.
  void give_up(const Error& error);
  void stop(bool with_checkpoint);
  void wind_down();
  void finish();

  Run run_;
  const RunConfig& config_;
  Post& post_;
  RoleTable roles_;
  Membership members_;
  Ledger ledger_;
  TaskFeed feed_;
  Pipeline pipeline_;
  HeldOutPasses passes_;
  BatchBalancer balancer_;
  /// This many first trainers together hold a whole checkpoint.
  std::int64_t savers_;

  Phase phase_ = Phase::loading;
  bool trainers_loading_ = false, save_due_ = false, final_ordered_ = false, saves_at_stop_ = false;
  bool has_lost_trainer_ = false;
  std::optional<Saving> saving_;
  std::int64_t next_save_ = 0, tokens_sampled_ = 0, skipped_in_a_row_ = 0;
  /// It counts the records whose lines the monitor has yet to send back for the listeners.
  std::int64_t awaited_lines_ = 0;
  /// These savers have not answered the order to halt.
  std::set<std::int64_t> halting_;
  /// They are ordered by the time at which they are acted on.
  std::deque<std::pair<double, Failed>> consequences_;
  std::map<std::int64_t, double> blocked_at_;
  double now_, ticked_at_, progress_at_, step_started_ = 0, halted_at_ = 0;
  std::optional<double> started_;
  /// This is when a stall last had the awaited groups issued again.
  std::optional<double> stalled_at_;
  Outcome outcome_;
};

}  // namespace troupe
