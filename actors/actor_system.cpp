#include <chrono>
#include <mutex>
#include <set>
#include <thread>

#include <caf/actor_registry.hpp>
#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <troupe/actors/actor_system.hpp>
#include <troupe/actors/role_actor.hpp>
#include <troupe/actors/tls_scribe.hpp>

namespace troupe {
namespace {

constexpr double exit_seconds = 10;
// CAF files what is published by port, though no port is open.
constexpr std::uint16_t nominal_port = 1;

struct Config : caf::actor_system_config {
  explicit Config(std::optional<double> timeout_seconds) {
    announce_messages(*this);
    // Every role has its own thread, so the pool has nothing to do, and this policy idles at no cost.
    set("scheduler.policy", caf::atom("sharing"));
    set("scheduler.max-threads", 1);
    if (!timeout_seconds) return;
    load<caf::io::middleman>();
    set("middleman.workers", 0);
    set("middleman.heartbeat-interval", timespan_of(std::min(1.0, *timeout_seconds / 5)));
    set("middleman.connection-timeout", caf::timespan(0));
  }
};

caf::actor broker_of(caf::actor_system& system) {
  return system.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"));
}

/// CAF leaves a broker's mailbox open when the broker ends. A late message would stay there and keep its sender alive,
/// for whose thread the actor system then waits for ever.
void close_mailbox_at_exit(const caf::actor& broker) {
  auto* own = caf::actor_cast<caf::scheduled_actor*>(broker);
  own->attach_functor([own] { own->caf::scheduled_actor::cleanup({}, nullptr); });
}

}  // namespace

struct ActorSystem::Parts {
  explicit Parts(std::optional<double> timeout_seconds) : config(timeout_seconds) {}

  struct Accepted {
    std::weak_ptr<WatchedConnection> link;
    double silent_seconds = 0;
  };

  Config config;
  caf::actor_system system{config};
  std::mutex mutex;
  std::vector<Accepted> accepted;
  AwakeClock clock;
  double watched_at = 0;
};

ActorSystem::ActorSystem(std::optional<double> timeout_seconds)
    : timeout_seconds_(timeout_seconds), parts_(std::make_unique<Parts>(timeout_seconds)) {
  if (timeout_seconds) close_mailbox_at_exit(broker_of(system()));
}

ActorSystem::~ActorSystem() {
  const double deadline = steady_seconds() + exit_seconds;
  while (system().registry().running() > 0 && steady_seconds() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // CAF would wait for ever for a role that is stuck, in a user's reward for one. That role keeps its system.
  if (system().registry().running() > 0) std::ignore = parts_.release();
}

caf::actor_system& ActorSystem::system() { return parts_->system; }

void ActorSystem::accept(tls::Connection connection, const caf::actor& greeter) {
  const auto link = std::make_shared<WatchedConnection>(std::move(connection));
  const std::scoped_lock lock(parts_->mutex);
  parts_->accepted.push_back({link});
  caf::anon_send(broker_of(system()), caf::publish_atom::value, make_tls_scribe(system(), link), nominal_port,
                 caf::actor_cast<caf::strong_actor_ptr>(greeter), std::set<std::string>());
}

void ActorSystem::drop_silent_links() {
  const double now = parts_->clock.seconds(), passed = now - std::exchange(parts_->watched_at, now);
  const std::scoped_lock lock(parts_->mutex);
  std::erase_if(parts_->accepted, [](const Parts::Accepted& accepted) { return accepted.link.expired(); });
  for (auto& [watched, silent_seconds] : parts_->accepted) {
    const auto link = watched.lock();
    if (!link) continue;
    silent_seconds = link->heard.exchange(false) ? 0 : silent_seconds + passed;
    if (silent_seconds > timeout_seconds_) link->connection.hang_up();
  }
}

caf::actor ActorSystem::connect(tls::Connection connection) {
  connection.require_host_within(timeout_seconds_.value_or(0));
  caf::actor greeter;
  std::string why = "it is ending";
  const caf::scoped_actor self(system());
  self->request(broker_of(system()), timespan_of(timeout_seconds_.value_or(0)), caf::connect_atom::value,
                make_tls_scribe(system(), std::make_shared<WatchedConnection>(std::move(connection))), nominal_port)
      .receive([&](const caf::node_id&, const caf::strong_actor_ptr& published,
                   const std::set<std::string>&) { greeter = caf::actor_cast<caf::actor>(published); },
               [&](const caf::error& error) { why = system().render(error); });
  if (!greeter) throw PeerError("{}", why);
  return greeter;
}

}  // namespace troupe
