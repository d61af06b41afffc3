#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <list>
#include <vector>

#include <arpa/inet.h>
#include <fmt/ranges.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/rand.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <troupe/io/clock.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/net/tls.hpp>

namespace troupe::tls {
namespace {

// These bound the connections that have not yet shown the secret. Past the limit, the oldest gives way.
constexpr double handshake_seconds = 10;
constexpr std::size_t max_handshakes = 256;

unsigned give_key(SSL* session, unsigned char* key, unsigned room) {
  const auto& secret = *static_cast<const std::string*>(SSL_get_app_data(session));
  if (secret.size() > room) return 0;
  std::ranges::copy(secret, key);
  return secret.size();
}

SSL* new_session(Connection::Side side) {
  std::signal(SIGPIPE, SIG_IGN);
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_method()), &SSL_CTX_free);
  if (!context || SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(context.get(), "TLS_AES_128_GCM_SHA256") != 1) {
    throw Error("OpenSSL does not offer TLS 1.3");
  }
  // No certificate is held or trusted, so the key is the only way for either side to get through.
  if (side == Connection::Side::client) SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_num_tickets(context.get(), 0);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  SSL_CTX_set_psk_server_callback(
      context.get(), [](SSL* own, const char*, unsigned char* key, unsigned room) { return give_key(own, key, room); });
  SSL_CTX_set_psk_client_callback(context.get(), [](SSL* own, const char*, char* identity, unsigned identity_room,
                                                    unsigned char* key, unsigned room) {
    std::snprintf(identity, identity_room, "troupe");
    return give_key(own, key, room);
  });
  SSL* session = SSL_new(context.get());
  if (session == nullptr) throw Error("OpenSSL could not start a session");
  return session;
}

sockaddr_in socket_address(const std::string& address, std::uint16_t port) {
  sockaddr_in result{.sin_family = AF_INET, .sin_port = htons(port)};
  if (::inet_pton(AF_INET, address.c_str(), &result.sin_addr) != 1) throw Error("{} is no IPv4 address", address);
  return result;
}

Descriptor new_socket() { return Descriptor(::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)); }

}  // namespace

std::string make_secret() {
  std::array<unsigned char, 32> bits{};
  if (RAND_bytes(bits.data(), bits.size()) != 1) throw Error("the system gave no random numbers for a secret");
  return fmt::format("{:02x}", fmt::join(bits, ""));
}

Connection::Connection(Descriptor socket, const std::string& secret, Side side)
    : socket_(std::move(socket)),
      secret_(std::make_unique<std::string>(secret)),
      session_(new_session(side), &SSL_free) {
  SSL_set_app_data(session_.get(), secret_.get());
  SSL_set_fd(session_.get(), socket_.get());
  (side == Side::client ? SSL_set_connect_state : SSL_set_accept_state)(session_.get());
}

std::optional<std::size_t> Connection::outcome(int result) const {
  if (result > 0) return result;
  const int error = SSL_get_error(session_.get(), result);
  // The queue of errors belongs to the thread. What is left in it would fail the next connection that has to wait.
  ERR_clear_error();
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return 0;
  return std::nullopt;
}

bool Connection::shake_hands() {
  const auto done = outcome(SSL_do_handshake(session_.get()));
  if (!done || (*done > 0 && SSL_session_reused(session_.get()) != 1)) {
    throw PeerError("what listens there does not share this secret");
  }
  return *done > 0;
}

std::optional<std::size_t> Connection::read(std::span<char> out) {
  if (out.empty()) return 0;
  return outcome(SSL_read(session_.get(), out.data(), static_cast<int>(std::min<std::size_t>(out.size(), INT_MAX))));
}

std::optional<std::size_t> Connection::write(std::span<const char> bytes) {
  if (bytes.empty()) return 0;
  return outcome(
      SSL_write(session_.get(), bytes.data(), static_cast<int>(std::min<std::size_t>(bytes.size(), INT_MAX))));
}

void Connection::require_host_within(double seconds) const {
  const auto milliseconds = static_cast<unsigned>(std::min(seconds * 1000, double{INT_MAX}));
  ::setsockopt(socket(), IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
}

void Connection::hang_up() const { ::shutdown(socket(), SHUT_RDWR); }

bool Connection::has_buffered() const { return SSL_pending(session_.get()) > 0; }

Connection connect(const std::string& address, std::uint16_t port, const std::string& secret, double seconds) {
  const double deadline = steady_seconds() + seconds;
  Connection connection(new_socket(), secret, Connection::Side::client);
  const auto wait_for = [&](short events) {
    for (pollfd polled{connection.socket(), events, 0}; ::poll(&polled, 1, 50) <= 0;) {
      if (steady_seconds() > deadline) throw PeerError("no answer within {} s", seconds);
    }
  };
  const sockaddr_in peer = socket_address(address, port);
  if (::connect(connection.socket(), reinterpret_cast<const sockaddr*>(&peer), sizeof peer) != 0) {
    int error = errno;
    if (socklen_t size = sizeof error; error == EINPROGRESS) {
      wait_for(POLLOUT);
      ::getsockopt(connection.socket(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error == ECONNREFUSED) throw Refused("{}", std::generic_category().message(error));
    if (error != 0) throw PeerError("{}", std::generic_category().message(error));
  }
  while (!connection.shake_hands()) wait_for(POLLIN);
  return connection;
}

Listener::Listener(const std::string& address, std::string secret, std::function<void(Connection)> admit,
                   std::uint16_t port)
    : socket_(new_socket()), secret_(std::move(secret)), admit_(std::move(admit)) {
  sockaddr_in own = socket_address(address, port);
  // The connections of a job that has just ended must not keep the next from its port.
  const int on = 1;
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  auto* any = reinterpret_cast<sockaddr*>(&own);
  socklen_t size = sizeof own;
  if (::bind(socket_.get(), any, size) != 0 || ::listen(socket_.get(), SOMAXCONN) != 0 ||
      ::getsockname(socket_.get(), any, &size) != 0) {
    throw Error("cannot listen on {}: {}", port > 0 ? fmt::format("{} at cluster.port {}", address, port) : address,
                last_error());
  }
  port_ = ntohs(own.sin_port);
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

void Listener::run(const std::stop_token& stop) {
  struct Handshake {
    Connection connection;
    double deadline;
  };
  std::list<Handshake> handshakes;
  const auto has_ended = [&](Handshake& handshake) {
    try {
      if (!handshake.connection.shake_hands()) return steady_seconds() > handshake.deadline;
    } catch (const PeerError&) {
      return true;
    }
    admit_(std::move(handshake.connection));
    return true;
  };
  const std::stop_callback wake(stop, [this] { ::shutdown(socket_.get(), SHUT_RDWR); });
  while (!stop.stop_requested()) {
    std::vector<pollfd> polled{{socket_.get(), POLLIN, 0}};
    for (const Handshake& handshake : handshakes) polled.push_back({handshake.connection.socket(), POLLIN, 0});
    ::poll(polled.data(), polled.size(), handshakes.empty() ? -1 : 100);
    if (Descriptor socket{::accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
      handshakes.push_back(
          {{std::move(socket), secret_, Connection::Side::server}, steady_seconds() + handshake_seconds});
    } else if (errno == EMFILE || errno == ENFILE) {
      // The caller stays in the queue, so the poll would not sleep.
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    handshakes.remove_if(has_ended);
    if (handshakes.size() > max_handshakes) handshakes.pop_front();
  }
}

}  // namespace troupe::tls
