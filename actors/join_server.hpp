#pragma once

#include <map>
#include <memory>
#include <optional>

#include <caf/scoped_actor.hpp>

#include <troupe/actors/actor_system.hpp>
#include <troupe/actors/context.hpp>
#include <troupe/engine/cluster/launcher.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/cluster/supervisor.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {

/// Process 0's side of a job of several processes. It lets the other processes in, shows what they print, carries out
/// what the Supervisor decides, and at the end sees them out. It outlives any coordinator, and runs on the thread of
/// `self`.
class JoinServer : Supervisor::Post {
 public:
  /// Listens at the address of `network`, with the port and the secret of `invitation`. All references must outlive it.
  JoinServer(ActorSystem& actors, const caf::scoped_actor& self, const RunConfig& config, const Placement& placement,
             const Network& network, Invitation invitation, int core_table);
  JoinServer(const JoinServer&) = delete;
  JoinServer& operator=(const JoinServer&) = delete;
  ~JoinServer() override;

  /// Has the workers start their roles under a new coordinator.
  void open(const std::vector<caf::actor>& handles, SetupText setup);
  /// Interrupts what the workers compute, because the current coordinator is stopping.
  void halt();
  /// Keeps further events for the next coordinator's monitor, because the current one is about to end.
  void close() { context_ = {}; }

  void greet(const Hello& hello, const caf::actor& agent);
  /// Starts a sampler on this host, beyond those of the config.
  void add_sampler();
  void on_down(const caf::down_msg& down);
  void replace(const Failed& worker) { supervisor_.lose(worker, clock_.seconds()); }
  /// Restarts the trainers. If the job has to end instead, returns why.
  std::optional<Failed> restart_trainers(const Failed& cause) {
    return supervisor_.restart_trainers(cause, clock_.seconds());
  }
  /// Does the periodic work. Call it many times a second.
  void tick();

 private:
  struct Member {
    caf::actor agent;
    Hello hello;
    std::int32_t core_table;
  };

  void start(std::size_t seat, std::int64_t incarnation) override { launcher_->start(seat, incarnation); }
  void welcome(std::size_t seat) override;
  void dismiss(std::size_t seat, const std::string& why) override;
  void to_coordinator(const Failed& failed) override;
  void log(Event event) override;

  /// Adds a process to the roster, and returns its core table.
  std::int32_t enrol(const Hello& hello);
  std::map<std::size_t, Member>::iterator member_at(const caf::actor_addr& address);
  void show(const Place& place, const std::string& line);

  const caf::scoped_actor& self_;
  const RunConfig& config_;
  const Placement& placement_;
  bool uses_interface_;
  AwakeClock clock_;
  Supervisor supervisor_;
  Roster roster_;
  /// The key is the seat.
  std::map<std::size_t, Member> members_;
  /// The context is empty between two coordinators.
  RoleContext context_;
  SetupText setup_;
  std::vector<Event> kept_events_;
  double waited_in_vain_at_ = 0;
  Terminal terminal_;
  std::optional<tls::Listener> listener_;
  std::optional<PostedInvitation> posted_;
  std::vector<Place> extra_places_;
  std::unique_ptr<Launcher> launcher_, extras_;
};

}  // namespace troupe
