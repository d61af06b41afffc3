#include <troupe/actors/join_server.hpp>
#include <troupe/actors/role_actor.hpp>
#include <troupe/engine/config/device.hpp>

namespace troupe {
namespace {

// Workers have this long to end when they are told to, and then when their stdin closes. After that they are killed.
constexpr double dismissal_seconds = 3, hang_up_seconds = 2;

}  // namespace

JoinServer::JoinServer(ActorSystem& actors, const caf::scoped_actor& self, const RunConfig& config,
                       const Placement& placement, const Network& network, Invitation invitation, int core_table)
    : self_(self),
      config_(config),
      placement_(placement),
      uses_interface_(network.uses_interface),
      supervisor_(config, placement, *this) {
  // MASTER_ADDR may lead to any interface, whichever one carries the weights.
  const bool has_master = placement.task && !placement.task->master.empty();
  const std::string address = !has_master ? network.address : placement.several_hosts ? "0.0.0.0" : "127.0.0.1";
  raise_descriptor_limit();
  enrol(Hello::from_here("coordinator", 0, 0, core_table));
  invitation.address = has_master && placement.several_hosts ? network.address : address;
  listener_.emplace(
      address, invitation.secret,
      [&actors, greeter = caf::actor(self)](tls::Connection connection) {
        actors.accept(std::move(connection), greeter);
      },
      invitation.port);
  invitation.port = listener_->port();
  kept_events_.push_back(make_event("listening", "coordinator", 0, -1, fmt::format("{}:{}", address, invitation.port)));
  posted_.emplace(config.run.dir, invitation);
  launcher_ =
      std::make_unique<Launcher>(config, placement.places, invitation, std::bind_front(&JoinServer::show, this));
  extras_ = std::make_unique<Launcher>(config, extra_places_, invitation, std::bind_front(&JoinServer::show, this));
}

JoinServer::~JoinServer() {
  posted_.reset();
  listener_.reset();
  for (const auto& [seat, member] : members_) self_->send(member.agent, Dismiss{});
  for (const double deadline = steady_seconds() + dismissal_seconds;
       !members_.empty() && steady_seconds() < deadline;) {
    self_->receive(
        [&](const caf::down_msg& down) {
          if (const auto member = member_at(down.source); member != members_.end()) members_.erase(member);
        },
        [&](const Hello&, const caf::actor& agent) { self_->send(agent, Dismiss{}); }, [](Halt) {},
        caf::after(timespan_of(0.01)) >> [] {});
  }
  launcher_->hang_up();
  extras_.reset();
  launcher_->wait(hang_up_seconds);
}

void JoinServer::open(const std::vector<caf::actor>& handles, SetupText setup) {
  context_ = RoleContext::from(nullptr, handles);
  setup_ = std::move(setup);
  for (Event& event : std::exchange(kept_events_, {})) self_->send(context_.monitor, std::move(event));
  supervisor_.open(clock_.seconds());
}

void JoinServer::halt() {
  supervisor_.close();
  for (const auto& [seat, member] : members_) self_->send(member.agent, Halt{});
}

void JoinServer::greet(const Hello& hello, const caf::actor& agent) {
  std::size_t seat = 0;
  try {
    seat = supervisor_.admit(hello, clock_.seconds());
  } catch (const InputError& error) {
    return self_->send(agent, Failed{hello.role, hello.rank, error.what()});
  }
  Member& member = members_[seat] = {agent, hello};
  const std::int64_t rank = member.hello.rank = supervisor_.place(seat).rank;
  self_->monitor(agent);
  log({"joined", hello.role, rank, hello.host, hello.pid, 0, -1,
       fmt::format("pid {} on {}, cores {}", hello.pid, hello.host, hello.cores)});
  member.core_table = enrol(member.hello);
  supervisor_.tick(clock_.seconds());
}

void JoinServer::add_sampler() {
  std::size_t taken = 0;
  for (const auto* places : {&placement_.places, &placement_.threads}) {
    for (const Place& place : *places) taken = std::max(taken, is_this_host(place.host) ? place.slots : 0);
  }
  extra_places_.push_back({.slot = taken + extra_places_.size()});
  extras_->start(extra_places_.size() - 1, 0);
}

std::int32_t JoinServer::enrol(const Hello& hello) {
  const Roster::Admission admission = roster_.admit(hello);
  const std::string warning = unused_gpus_warning(config_, hello.host, hello.gpus);
  if (admission.first_with_gpus && !warning.empty()) {
    JoinServer::log({"warning", hello.role, hello.rank, hello.host, hello.pid, 0, -1, warning});
  }
  return admission.core_table;
}

std::map<std::size_t, JoinServer::Member>::iterator JoinServer::member_at(const caf::actor_addr& address) {
  return std::ranges::find(members_, address, [](const auto& member) { return member.second.agent.address(); });
}

void JoinServer::on_down(const caf::down_msg& down) {
  const auto member = member_at(down.source);
  if (member == members_.end()) return;
  const Hello hello = member->second.hello;
  // A worker's connection closes just before its exit status can be read, and the status says more. A host that is cut
  // off has no status to give, and the losses of its other workers follow at once.
  if (steady_seconds() > waited_in_vain_at_ + 1 && !launcher_->wait(0.3, member->first)) {
    waited_in_vain_at_ = steady_seconds();
  }
  tick();
  supervisor_.lose({hello.role, hello.rank,
                    fmt::format("lost process {} on {}: it has ended, or was silent for {} s", hello.pid, hello.host,
                                config_.cluster.timeout_seconds),
                    Failed::Kind::lost, hello.incarnation, hello.pid, hello.host},
                   clock_.seconds());
}

void JoinServer::tick() {
  const double now = clock_.seconds();
  supervisor_.tick(now);
  try {
    for (const auto& [seat, incarnation, status, how] :
         launcher_->poll([&](std::size_t index) { return supervisor_.has_joined(index); })) {
      supervisor_.ended(seat, incarnation, status, how, now);
    }
    extras_->poll([](std::size_t) { return true; });
  } catch (const Error&) {
    supervisor_.give_up(failure_of(std::current_exception(), "coordinator", 0, 0));
  }
}

void JoinServer::welcome(std::size_t seat) {
  const Member& member = members_.at(seat);
  SetupText setup = setup_;
  std::erase_if(setup.stage_models, [&](const SetupText::StageText& text) { return text.role != member.hello.role; });
  self_->send(
      member.agent,
      Welcome{member.hello.rank, member.core_table, placement_.several_hosts, std::move(setup), uses_interface_},
      context_.handles());
}

void JoinServer::dismiss(std::size_t seat, const std::string& why) {
  launcher_->kill(seat);
  const auto member = members_.extract(seat);
  if (member.empty()) return;
  roster_.remove(member.mapped().hello);
  self_->send(member.mapped().agent, Dismiss{why});
}

void JoinServer::to_coordinator(const Failed& failed) {
  if (context_.coordinator) self_->send(context_.coordinator, failed);
}

void JoinServer::log(Event event) {
  event = stamped(std::move(event));
  if (context_.monitor) return self_->send(context_.monitor, std::move(event));
  kept_events_.push_back(std::move(event));
}

void JoinServer::show(const Place& place, const std::string& line) {
  terminal_.line(fmt::format("[{}{}] {}", place.name(), place.host.empty() ? "" : " on " + place.host, line));
  log({.name = "output", .role = place.role, .rank = place.rank, .detail = line});
}

}  // namespace troupe
