#pragma once

#include <map>
#include <optional>

#include "run.hpp"
#include <troupe/engine/config/mesh.hpp>
#include <troupe/engine/episodes/episodes.hpp>
#include <troupe/engine/rollout/scheduler.hpp>
#include <troupe/engine/schedule/coordinator.hpp>
#include <troupe/engine/weights/checkpoint_engine.hpp>

/// These classes stand in for the roles of actors/, around the same plain classes.
namespace troupe::simulation {

class Head;

/// A copy of the model. Each of its tensors holds the number that stands for the version.
struct Model {
  explicit Model(const RunConfig& config);

  /// Returns one of `count` equal shares.
  TensorSources sources(std::int64_t index = 0, std::int64_t count = 1) const;
  void fill(Weights weights);
  /// Returns the number that all tensors hold. Throws if they differ.
  Weights whole() const;

  std::shared_ptr<std::vector<Weights>> tensors;
  std::shared_ptr<Sink> sink;
};

/// A role with its checkpoint engine, which moves real buckets.
class EngineRole : public Actor, CheckpointEngine::Post {
 public:
  EngineRole(Head& head, Process& own, Failed identity);

  void handle(CheckpointEngine::Message message);
  void pull(const Pull& order, const Model& into, std::function<void(std::int64_t)> then);
  Announce publish(Channel channel, std::int64_t version, Snapshot::Kind kind, const Model& model,
                   std::int64_t index = 0, std::int64_t count = 1);
  void fail(const PeerError& error) override;
  void fail(Failed::Kind kind, std::string reason);
  const std::string& name() const { return name_; }

 protected:
  Head& head_;
  Run& run_;
  World& world_;
  Failed identity_;
  std::shared_ptr<Staging> staging_;

 private:
  void to_tracker(std::variant<Seek, Whole> message) override;
  void to_peer(const std::string& peer, std::variant<Open, Opened, Release> message) override;
  void pulled(std::int64_t version) override;
  void wake() override;
  void log(std::string event, std::int64_t version, std::string detail, std::vector<Figure> figures) override;

  std::string name_;
  CheckpointEngine engine_;
  std::function<void(std::int64_t)> then_;
  bool awake_ = false;
};

class WorkerRole : public EngineRole {
 public:
  using EngineRole::EngineRole;

  /// Tells the role that the coordinator is stopping.
  void interrupt() { halted_ = true; }

 protected:
  bool halted_ = false;
};

class SamplerRole : public WorkerRole {
 public:
  SamplerRole(Head& head, Process& own, const Failed& identity);

  using Message = std::variant<Task, Generate, Forget, Cancel, Published>;

  void handle(const Message& message);
  bool is_idle() const { return scheduler_.groups() == 0; }

 private:
  void work();
  void draw(const Scheduler::Step& step);
  void tell_gateway(const std::variant<Hosting, Generated>& message);

  Scheduler scheduler_;
  Model serving_, shadow_;
  bool busy_ = false;
  std::deque<Message> mailbox_;
  std::optional<std::int64_t> arrived_;
  std::int64_t held_version_ = -1;
};

class TrainerRole : public WorkerRole {
 public:
  TrainerRole(Head& head, Process& own, const Failed& identity);

  void handle(std::variant<Load, Batch, Save, Halt> message);

 private:
  void work();
  void compute(const Batch& batch);
  void measure(const Batch& batch);
  void finish_step_if_summed();
  void to_coordinator(const Coordinator::Message& message);
  void announce(const Announce& announce);

  Mesh mesh_;
  Model model_;
  std::int64_t version_;
  bool loaded_ = false, busy_ = false, gathering_ = false, publishes_ = false;
  /// A reader may still hold this version after it is withdrawn.
  std::weak_ptr<Snapshot> streamed_;
  std::deque<std::variant<Batch, Save, Halt>> mailbox_;
  Weights gradient_ = 0;
  /// The keys are the step and the rank.
  std::map<std::int64_t, std::map<std::int64_t, Weights>> gradients_;
};

/// The reward, or a worker of a source, a stage or a listener.
class CalledRole : public WorkerRole {
 public:
  using Call = std::variant<Group, PickCall, RunEvent>;

  CalledRole(Head& head, Process& own, const Failed& identity);

  void handle(Call call);
  /// Makes the role's code hang from now on.
  void hang() { hangs_ = true; }

 private:
  void report_ready();
  void answer(const Call& call);
  void reward(Group group);

  const RoleSpec& spec_;
  Model model_;
  SourceRunner source_;
  bool hangs_ = false;
  double busy_until_ = 0;
};

/// The simulated gateway. Its agent thinks between its turns, and now and then leaves a reply out of its history.
class GatewayRole : public Actor {
 public:
  explicit GatewayRole(Head& head);

  void assign(const Assignment& assignment, SamplerRole& sampler);
  void handle(std::variant<Cancel, Hosting, Generated> message);

 private:
  void advance();
  void play(std::int64_t episode, std::vector<std::int32_t> prompt);

  Head& head_;
  std::map<std::int64_t, SamplerRole*> samplers_;
  Episodes episodes_;
};

class WriterRole : public EngineRole {
 public:
  WriterRole(Head& head, Process& own);

  void write(const Save& save);

 private:
  void pull_next(const Save& save, StoredCheckpoint draft);

  Model model_;
};

/// One coordinator with the other roles of process 0, and the workers' roles that belong to it.
class Head : public Actor, Coordinator::Post {
 public:
  using Owner = std::function<void(std::variant<Failed, Wished, Stopping, Outcome>)>;

  Head(Run& own_run, Process& own, Owner owner);

  void handle(Coordinator::Message message);
  void join(const Joined& joined, WorkerRole& worker);
  void lose(const Process& lost);
  /// Ends the coordinator with all its roles.
  void end();

  Run& run;
  const StoredCheckpoint start;
  /// Whether a group has gone to a reward that never returns.
  bool has_lost_group = false;
  Tracker tracker;
  /// The gateway is null in a run without episodes.
  GatewayRole* gateway = nullptr;
  std::map<std::string, EngineRole*> engines;
  std::map<std::int64_t, TrainerRole*> trainers;

 private:
  void tick();
  void to_sampler(std::int64_t rank, std::variant<Task, Cancel, Published> message) override;
  void to_trainer(std::int64_t rank, std::variant<Load, Batch, Save, Halt> message) override;
  void to_worker(const std::string& role, std::int64_t rank, CalledRole::Call call) override;
  void to_writer(Save save) override;
  void to_tracker(Retain retain) override;
  void to_monitor(std::variant<Event, StepRecord, HeldOutRecord, Status> message) override;
  void to_owner(std::variant<Failed, Wished, Stopping, Outcome> message) override;

  Owner owner_;
  Coordinator coordinator_;
  WriterRole* writer_ = nullptr;
  /// This maps a role and a rank to the incarnation and the worker.
  std::map<std::pair<std::string, std::int64_t>, std::pair<std::int64_t, WorkerRole*>> workers_;
};

}  // namespace troupe::simulation
