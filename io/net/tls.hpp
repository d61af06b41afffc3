#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include <troupe/io/error.hpp>
#include <troupe/io/files.hpp>

struct ssl_st;

/// These TCP connections link processes that know one secret, by TLS 1.3 with a pre-shared key. Each side proves that
/// it has the secret without sending it, and all that follows is encrypted. Using one makes the process ignore SIGPIPE.
namespace troupe::tls {

/// Returns 256 random bits, as text.
std::string make_secret();

/// One end of a connection. No call blocks. One thread at a time may use it.
class Connection {
 public:
  enum class Side : std::uint8_t { client, server };

  Connection(Descriptor socket, const std::string& secret, Side side);

  int socket() const { return socket_.get(); }
  /// Goes on with the handshake. Returns false while it waits for the peer to send. Throws PeerError if it fails.
  bool shake_hands();

  /// These return the number of bytes that were moved, which may be 0, or nothing once the connection has ended.
  std::optional<std::size_t> read(std::span<char> out);
  std::optional<std::size_t> write(std::span<const char> bytes);
  /// Ends the connection once the peer's host has acknowledged nothing for this long. A suspended process's host still
  /// acknowledges.
  void require_host_within(double seconds) const;
  /// Ends the connection now, from any thread, and drops what is unsent.
  void hang_up() const;
  /// Whether bytes wait that the socket no longer shows.
  bool has_buffered() const;

 private:
  std::optional<std::size_t> outcome(int result) const;

  Descriptor socket_;
  std::unique_ptr<std::string> secret_;
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> session_;
};

/// The error for a host that is there, but on whose port nothing listens.
class Refused : public PeerError {
 public:
  using PeerError::PeerError;
};

/// Connects to a Listener. Throws PeerError, with the reason, unless the other side has shown the secret within
/// `seconds`.
Connection connect(const std::string& address, std::uint16_t port, const std::string& secret, double seconds);

/// Listens on the given port, or with 0 on one that the system chooses. Only connections that have shown the secret are
/// passed on, from its own thread; others are closed, and hold up nobody.
class Listener {
 public:
  Listener(const std::string& address, std::string secret, std::function<void(Connection)> admit,
           std::uint16_t port = 0);

  std::uint16_t port() const { return port_; }

 private:
  void run(const std::stop_token& stop);

  Descriptor socket_;
  std::uint16_t port_ = 0;
  std::string secret_;
  std::function<void(Connection)> admit_;
  std::jthread thread_;
};

}  // namespace troupe::tls
