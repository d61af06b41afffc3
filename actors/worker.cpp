#include <thread>

#include <caf/scoped_actor.hpp>

#include <troupe/actors/role.hpp>
#include <troupe/actors/stage.hpp>
#include <troupe/actors/worker.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/io/signals.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/kernels/cpu/allocator.hpp>

namespace troupe {
namespace {

/// Speaks for a worker's process to the lobby, from the main thread.
class Agent {
 public:
  explicit Agent(const WorkerOptions& options) : place_(options.place), is_extra_(place_.rank < 0) {
    constexpr int min_tries = 3;
    const double deadline = steady_seconds() + options.patience_seconds;
    for (int tries = 1;; ++tries) {
      try {
        connect(options.invitation());
        return;
      } catch (const PeerError& error) {
        if (tries >= min_tries && steady_seconds() > deadline)
          throw Error("{} could not join: {}", name(), error.what());
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }

  int run() {
    const StopSignals signals;
    const caf::scoped_actor& self = *self_;
    self->monitor(lobby_);
    self->send(lobby_, Hello::from_here(place_.role, place_.rank, core_table_->id()), caf::actor(self));
    for (bool dismissed = false, signalled = false; !dismissed;) {
      self->receive([&](const Welcome& welcome, const std::vector<caf::actor>& handles) { start(welcome, handles); },
                    [&](const Failed& refusal) { throw InputError("{}", refusal.reason); },
                    [&](Halt) {
                      if (cast_.process) cast_.process->halting.request_stop();
                    },
                    [&](Dismiss) { dismissed = true; }, [&](const caf::down_msg& down) { on_down(down); },
                    caf::after(timespan_of(0.05)) >> [] {});
      const int signal = StopSignals::received();
      if (signal != 0 && is_extra_) return 128 + signal;
      if (signal != 0 && cast_.coordinator && !std::exchange(signalled, true))
        self->send(cast_.coordinator, Halt{signal});
    }
    // Process 0 has the job's status. Any other here could make a scheduler kill that before it has said why.
    return 0;
  }

 private:
  std::string name() const { return fmt::format("{} on {}", place_.name(), host_name()); }

  void connect(const Invitation& invitation) {
    address_ = invitation.address;
    if (!stage_) {
      stage_ = std::make_unique<Stage>(invitation.timeout_seconds);
      self_ = std::make_unique<caf::scoped_actor>(stage_->system());
    }
    try {
      lobby_ =
          stage_->connect(tls::connect(address_, invitation.port, invitation.secret, invitation.timeout_seconds / 3));
    } catch (const PeerError& error) {
      throw PeerError("{}:{}: {}. Check that the job still runs, and that its cluster.interface leads here", address_,
                      invitation.port, error.what());
    }
  }

  void start(const Welcome& welcome, const std::vector<caf::actor>& handles) {
    place_.rank = welcome.rank;
    cast_ = Cast::from(nullptr, handles);
    try {
      const auto setup = std::make_shared<Setup>(setup_from(welcome.setup));
      const Network network = network_towards(setup->config, address_, welcome.several_hosts);
      cast_.process = std::make_shared<Process>(setup, std::make_shared<ucx::Context>(network.devices),
                                                SharedSegment::attach(welcome.core_table));
    } catch (const Error&) {
      if (is_extra_) throw;
      return (*self_)->send(cast_.coordinator, failure_of(std::current_exception(), place_.role, place_.rank));
    }
    use_caching_allocator();
    roles_ = spawn_worker(stage_->system(), cast_, place_);
    for (const caf::actor& role : roles_) (*self_)->monitor(role);
    if (is_extra_) Terminal().line(fmt::format("joined the job as {}. Ctrl-C leaves it", place_.name()));
  }

  void on_down(const caf::down_msg& down) const {
    if (down.source == lobby_) throw Error("{} has lost its job, and ends", name());
    // Any other worker's failure ends the job, and process 0 says why.
    if (!is_extra_ || !down.reason) return;
    const caf::message& context = down.reason.context();
    throw Error(
        "{} failed: {}", name(),
        context.match_elements<std::string>() ? context.get_as<std::string>(0) : stage_->system().render(down.reason));
  }

  Place place_;
  bool is_extra_;
  std::string address_;
  std::shared_ptr<SharedSegment> core_table_ = CoreShare::make_table();
  std::unique_ptr<Stage> stage_;
  std::unique_ptr<caf::scoped_actor> self_;
  caf::actor lobby_;
  Cast cast_;
  std::vector<caf::actor> roles_;
};

}  // namespace

int run_worker(const WorkerOptions& options) {
  if (const Place& place = options.place; place.slots > 0)
    bind_to(cores_of_slot(numa_nodes(), place.slot, place.slots));
  raise_descriptor_limit();
  // Never destroyed: a role may be in the middle of a long pass.
  static auto* const agent = new Agent(options);
  return agent->run();
}

}  // namespace troupe
