#include <thread>

#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <troupe/actors/actor_system.hpp>
#include <troupe/actors/role_actor.hpp>
#include <troupe/actors/worker.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/io/signals.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/kernels/cpu/allocator.hpp>
#include <troupe/kernels/cpu/repeatable.hpp>

namespace troupe {
namespace {

/// Speaks for a worker's process to the join server, from the main thread.
class WorkerProcess {
 public:
  WorkerProcess(Place place, Invitation invitation, LossFunction own_loss, std::vector<Role> own_roles)
      : place_(std::move(place)),
        invitation_(std::move(invitation)),
        own_loss_(std::move(own_loss)),
        own_roles_(std::move(own_roles)),
        is_extra_(place_.rank < 0),
        actors_(invitation_.timeout_seconds),
        self_(actors_.system()) {}

  int run() {
    connect();
    const StopSignals signals;
    self_->monitor(join_server_);
    self_->send(join_server_, Hello::from_here(place_.role, place_.rank, invitation_.incarnation, core_table_->id()),
                caf::actor(self_));
    for (bool dismissed = false, signalled = false; !dismissed;) {
      self_->receive(
          [&](Welcome& welcome, std::vector<caf::actor>& handles) {
            end_roles();
            next_ = {std::move(welcome), std::move(handles)};
          },
          [&](const Failed& refusal) { throw InputError("{}", refusal.reason); },
          [&](Halt) {
            next_.reset();
            if (const auto process = process_.lock()) process->halting.request_stop();
          },
          [&](const Dismiss& dismiss) {
            if (!dismiss.why.empty()) throw Error("{} ends: {}", name(), dismiss.why);
            dismissed = true;
          },
          [&](const caf::down_msg&) { throw Error("{} has lost its job, and ends", name()); },
          caf::after(timespan_of(next_ ? 0.005 : 0.05)) >> [] {});
      // The old roles end first, so that their memory is free.
      if (process_.expired()) {
        if (const auto next = std::exchange(next_, {})) start(next->first, next->second);
      }
      const int signal = invitation_.signal != 0 ? invitation_.signal : StopSignals::received();
      if (signal != 0 && is_extra_) return 128 + signal;
      if (signal != 0 && !std::exchange(signalled, true)) self_->send(join_server_, Halt{signal});
    }
    // Process 0 has the job's status. Any other status here could make a scheduler kill process 0 before it has said
    // why.
    return 0;
  }

 private:
  std::string name() const { return fmt::format("{} on {}", place_.name(), host_name()); }

  void connect() {
    constexpr int max_tries = 3;
    const auto& [job, address, port, secret, timeout_seconds, incarnation, signal] = invitation_;
    for (int tries = 1; !join_server_; ++tries) {
      try {
        join_server_ = actors_.connect(tls::connect(address, port, secret, timeout_seconds / max_tries));
      } catch (const PeerError& error) {
        if (tries == max_tries) {
          throw Error(
              "{} could not join: {}:{}: {}. Check that the job still runs, and that its cluster.interface leads here",
              name(), address, port, error.what());
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      }
    }
  }

  void start(const Welcome& welcome, const std::vector<caf::actor>& handles) {
    const bool is_first = !ucx_;
    place_.rank = welcome.rank;
    RoleContext context = RoleContext::from(nullptr, handles);
    try {
      const auto setup = std::make_shared<Setup>(setup_from(welcome.setup, own_loss_));
      if (RoleTable(setup->config).at(place_.role).kind == RoleKind::trainer &&
          welcome.setup.has_own_loss != (own_loss_ != nullptr)) {
        throw Error("{} runs a program with another loss than the job's. Check cluster.program", name());
      }
      if (is_first) {
        ensure(!setup->config.run.deterministic || make_mkl_repeatable(), "nothing has computed yet");
        const Network network =
            network_towards(setup->config, invitation_.address, welcome.several_hosts, welcome.uses_interface);
        ucx_ = std::make_shared<ucx::Context>(network.devices, invitation_.secret);
        if (auto shared = SharedSegment::attach(welcome.core_table)) core_table_ = std::move(shared);
      }
      process_ = context.process = held_ = std::make_shared<Process>(setup, ucx_, core_table_);
      context.incarnation = invitation_.incarnation;
    } catch (const Error&) {
      if (is_extra_) throw;
      return self_->send(context.coordinator,
                         failure_of(std::current_exception(), place_.role, place_.rank, invitation_.incarnation));
    }
    use_caching_allocator();
    roles_ = spawn_worker(actors_.system(), context, place_, own_roles_);
    if (is_extra_ && is_first)
      Terminal().line(fmt::format("joined the job as {}{}", place_.name(),
                                  ::isatty(STDERR_FILENO) != 0 ? ". Ctrl-C leaves it" : ""));
  }

  void end_roles() {
    if (held_) std::exchange(held_, nullptr)->halting.request_stop();
    for (const caf::actor& role : std::exchange(roles_, {})) caf::anon_send_exit(role, caf::exit_reason::user_shutdown);
  }

  Place place_;
  Invitation invitation_;
  LossFunction own_loss_;
  std::vector<Role> own_roles_;
  bool is_extra_;
  std::shared_ptr<SharedSegment> core_table_ = CoreShare::make_table();
  ActorSystem actors_;
  caf::scoped_actor self_;
  caf::actor join_server_;
  std::shared_ptr<ucx::Context> ucx_;
  /// The Process is held for as long as the job may read from it, even if its roles have failed.
  std::shared_ptr<Process> held_;
  std::weak_ptr<Process> process_;
  std::vector<caf::actor> roles_;
  std::optional<std::pair<Welcome, std::vector<caf::actor>>> next_;
};

}  // namespace

int run_worker(const Place& place, const Invitation& invitation, LossFunction own_loss, std::vector<Role> own_roles) {
  if (place.slots > 0) bind_to(cores_of_slot(numa_nodes(), place.slot, place.slots));
  raise_descriptor_limit();
  // The worker is never destroyed, since a role may be in the middle of a long pass.
  static auto* const worker = new WorkerProcess(place, invitation, std::move(own_loss), std::move(own_roles));
  return worker->run();
}

}  // namespace troupe
