#include <mutex>
#include <thread>

#include <ATen/ops/empty.h>
#include <caf/event_based_actor.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>

#include <troupe/actors/actor_system.hpp>
#include <troupe/actors/role_actor.hpp>
#include <troupe/actors/tensor_link.hpp>
#include <troupe/engine/cluster/invitation.hpp>
#include <troupe/engine/cluster/network.hpp>
#include <troupe/engine/config/run_file.hpp>
#include <troupe/io/net/interfaces.hpp>

namespace troupe {
namespace {

std::byte* bytes_of(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.data_ptr()); }

at::ScalarType type_named(const std::string& name) {
  for (int i = 0; i < static_cast<int>(at::ScalarType::NumOptions); ++i) {
    if (const auto type = static_cast<at::ScalarType>(i); c10::toString(type) == name) return type;
  }
  throw Error("the sender has a tensor of the unknown type {}", name);
}

TensorSource source_of(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_quantized()) {
    throw InputError("the tensor {} is undefined, sparse or quantized. Publish dense ones", name);
  }
  const at::Tensor plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous();
  return {{name, c10::toString(plain.scalar_type()), plain.sizes().vec(), plain.nbytes()},
          [plain](std::size_t offset, std::span<std::byte> out) {
            std::memcpy(out.data(), bytes_of(plain) + offset, out.size());
          }};
}

/// Each version gets new tensors.
std::shared_ptr<Sink> sink_into(const std::shared_ptr<NamedTensors>& tensors) {
  auto sink = std::make_shared<Sink>();
  sink->prepare = [tensors](std::span<const TensorInfo> infos) {
    tensors->clear();
    for (const TensorInfo& info : infos) {
      const at::Tensor& made = (*tensors)[info.name] = at::empty(info.shape, type_named(info.dtype));
      ensure(made.nbytes() == info.bytes, "a tensor's bytes fit its shape");
    }
  };
  sink->store = [tensors](const TensorInfo& info, std::size_t offset, std::span<const std::byte> bytes) {
    std::memcpy(bytes_of(tensors->at(info.name)) + offset, bytes.data(), bytes.size());
  };
  sink->read = [tensors](const TensorInfo& info, std::size_t offset, std::span<std::byte> out) {
    std::memcpy(out.data(), bytes_of(tensors->at(info.name)) + offset, out.size());
  };
  return sink;
}

void pause_briefly() { std::this_thread::sleep_for(std::chrono::milliseconds(10)); }

/// The newest version that a receiver has pulled, and how many have.
struct Receipts {
  std::mutex mutex;
  std::int64_t version = -1, count = 0;
};

/// Gives each receiver a rank, the settings and the tracker, and takes its receipts.
caf::behavior greeting(const std::string& settings, bool uses_interface, const caf::actor& tracker,
                       const std::shared_ptr<Receipts>& receipts) {
  return {[=, ranks = std::make_shared<std::int64_t>()](Work) {
            return caf::make_message(Welcome{.rank = (*ranks)++, .setup = {settings}, .uses_interface = uses_interface},
                                     tracker);
          },
          [=](const Pulled& pulled) {
            const std::scoped_lock lock(receipts->mutex);
            if (pulled.version > receipts->version)
              std::tie(receipts->version, receipts->count) = std::pair(pulled.version, 0);
            if (pulled.version == receipts->version) ++receipts->count;
          }};
}

std::pair<Invitation, tls::Connection> call_sender(const fs::path& folder, double seconds) {
  for (const double deadline = steady_seconds() + seconds;; pause_briefly()) {
    try {
      const Invitation found = Invitation::from_file(invitation_path(folder));
      return {found, tls::connect(found.address, found.port, found.secret, found.timeout_seconds)};
    } catch (const Error& error) {
      if (!(steady_seconds() < deadline)) throw Error("found no sender through {}: {}", folder.string(), error.what());
    }
  }
}

/// An engine with no job around it.
struct End {
  explicit End(double timeout_seconds) : node(timeout_seconds) {}
  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End() {
    for (const caf::actor& actor : actors) caf::anon_send_exit(actor, caf::exit_reason::user_shutdown);
  }

  void start(const RunConfig& config, const Network& network, const std::string& secret, const char* role,
             std::int64_t rank) {
    context.process = std::make_shared<Process>(config, std::make_shared<ucx::Context>(network.devices, secret));
    engine = spawn_checkpoint_engine(node.system(), context, role, rank);
    actors.push_back(caf::actor_cast<caf::actor>(engine.actor));
  }

  ActorSystem node;
  RoleContext context;
  Engine engine;
  std::vector<caf::actor> actors;
};

}  // namespace

struct TensorSender::State : End {
  using End::End;

  std::int64_t version = -1;
  std::optional<tls::Listener> listener;
  std::optional<PostedInvitation> posted;
  std::shared_ptr<Receipts> receipts = std::make_shared<Receipts>();
  /// This thread watches the links, so that a frozen receiver does not hold up those that it relays to.
  std::jthread watch;
};

TensorSender::TensorSender(const fs::path& folder) : TensorSender(folder, Options()) {}

TensorSender::TensorSender(const fs::path& folder, const Options& options) {
  RunConfig config;
  config.source = "TensorSender";
  config.cluster.interface = options.interface;
  config.sync.bucket_mib = options.bucket_mib;
  check_keys(config);
  const Network network = choose_network(config, options.interface != "lo");
  fs::create_directories(folder);
  state_ = std::make_unique<State>(config.cluster.timeout_seconds);
  State& state = *state_;
  caf::actor_system& system = state.node.system();
  const std::string secret = tls::make_secret();
  state.start(config, network, secret, "sender", 0);
  state.context.tracker = spawn_tracker(system, state.context);
  const auto tracker = state.actors.emplace_back(caf::actor_cast<caf::actor>(state.context.tracker));
  const auto greeter = state.actors.emplace_back(
      system.spawn(greeting, to_text(to_run_file(config)), network.uses_interface, tracker, state.receipts));
  Invitation invitation{
      .address = network.address, .secret = secret, .timeout_seconds = config.cluster.timeout_seconds};
  invitation.port =
      state.listener
          .emplace(network.address, invitation.secret,
                   [&state, greeter](tls::Connection link) { state.node.accept(std::move(link), greeter); })
          .port();
  state.posted.emplace(folder, invitation);
  state.watch = std::jthread([&state](const std::stop_token& stop) {
    for (; !stop.stop_requested(); pause_briefly()) state.node.drop_silent_links();
  });
}

TensorSender::~TensorSender() = default;

void TensorSender::publish(std::int64_t version, const NamedTensors& tensors) {
  if (version <= state_->version) {
    throw InputError("version {} cannot be published. Give one above {}", version, state_->version);
  }
  TensorSources sources;
  for (const auto& [name, tensor] : tensors) sources.push_back(source_of(name, tensor));
  if (std::ranges::all_of(sources, [](const TensorSource& source) { return source.bytes == 0; })) {
    throw InputError("version {} has no values. Publish at least one", version);
  }
  const Engine& engine = state_->engine;
  Manifest manifest = engine.staging->publish(Channel::sampler, version, Snapshot::Kind::copied, std::move(sources));
  state_->version = version;
  caf::anon_send(state_->context.tracker, Announce{std::move(manifest), peer_of("sender", 0)},
                 caf::actor_cast<caf::actor>(engine.actor));
  caf::anon_send(state_->context.tracker, Retain{Channel::sampler, version});
}

bool TensorSender::wait_for(std::int64_t receivers, double seconds) {
  Receipts& receipts = *state_->receipts;
  for (const double deadline = steady_seconds() + seconds;; pause_briefly()) {
    const std::scoped_lock lock(receipts.mutex);
    if ((receipts.version == state_->version ? receipts.count : 0) >= receivers) return true;
    if (!(steady_seconds() < deadline)) return false;
  }
}

struct TensorReceiver::State : End {
  using End::End;

  caf::scoped_actor self{node.system()};
  caf::actor greeter;
  std::shared_ptr<NamedTensors> tensors = std::make_shared<NamedTensors>();
  std::shared_ptr<Sink> sink = sink_into(tensors);
  std::int64_t version = -1;
  bool is_pulling = false;
  std::string failure;
};

TensorReceiver::TensorReceiver(const fs::path& folder, double seconds) {
  auto [invitation, connection] = call_sender(folder, seconds);
  state_ = std::make_unique<State>(invitation.timeout_seconds);
  State& state = *state_;
  Welcome welcome;
  caf::actor tracker;
  try {
    state.greeter = state.node.connect(std::move(connection));
    state.self->request(state.greeter, timespan_of(invitation.timeout_seconds), Work{})
        .receive(
            [&](Welcome& given, const caf::actor& handle) { std::tie(welcome, tracker) = std::tie(given, handle); },
            [](const caf::error&) {});
    if (!tracker) throw PeerError("it does not answer");
  } catch (const PeerError& error) {
    throw Error("no sender is at {}:{}: {}", invitation.address, invitation.port, error.what());
  }
  RunConfig config = from_run_file(parse_json(welcome.setup.config, "the sender's settings"));
  // The sender's interface may have another name here.
  config.cluster.interface = RunConfig().cluster.interface;
  state.context.tracker = caf::actor_cast<TrackerActor>(tracker);
  state.start(config,
              network_towards(config, invitation.address, !is_loopback(invitation.address), welcome.uses_interface),
              invitation.secret, "receiver", welcome.rank);
  state.self->monitor(tracker);
  state.self->monitor(state.engine.actor);
}

TensorReceiver::~TensorReceiver() = default;

std::optional<TensorReceiver::Version> TensorReceiver::pull(double seconds) {
  State& state = *state_;
  if (!state.failure.empty()) throw Error("{}", state.failure);
  if (!std::exchange(state.is_pulling, true)) {
    state.self->send(state.engine.actor, Pull{Channel::sampler, state.version},
                     state.context.process->sinks.put(state.sink));
  }
  constexpr double longest_seconds = 1e9;
  const auto fail = [&](const caf::error& why) {
    state.failure = fmt::format("the sender has ended or is lost ({})", state.node.system().render(why));
  };
  state.self->receive(
      [&](Pulled pulled) {
        state.version = pulled.version;
        state.is_pulling = false;
        state.self->send(state.greeter, pulled);
      },
      [&](const caf::down_msg& down) { fail(down.reason); }, [&](const caf::error& why) { fail(why); },
      caf::after(timespan_of(std::fmin(std::fmax(seconds, 0), longest_seconds))) >> [] {});
  if (!state.failure.empty()) throw Error("{}", state.failure);
  return state.is_pulling ? std::nullopt : std::optional(Version{state.version, *state.tensors});
}

}  // namespace troupe
