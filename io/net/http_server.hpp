#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace troupe {

/// Serves HTTP/1.1 from one thread of its own, with TLS if it has a certificate. Any number of requests may wait for
/// their responses at once, and any thread may give one.
class HttpServer {
 public:
  static constexpr std::size_t max_header_bytes = std::size_t{32} << 10, max_body_bytes = std::size_t{16} << 20;
  /// The end of a response waits for Handler::finished(). It covers the last events of a stream, on which a client may
  /// act. A client that leaves within that end, or within what the sockets' buffers hold, counts as served.
  static constexpr std::size_t held_back_bytes = std::size_t{64} << 10;

  struct Options {
    /// This is an IP address. The port 0 stands for any that is free.
    std::string address = "127.0.0.1";
    std::uint16_t port = 0;
    /// These are the paths of PEM files. Without them, the address has to be a loopback one.
    std::string certificate, private_key;
    std::int64_t max_connections = 4096;
  };

  struct Request {
    /// Returns an empty text if there is no such header. `name` is in lower case.
    std::string header(const std::string& name) const;

    std::int64_t id = 0;
    /// The path is without its query.
    std::string method, path;
    std::map<std::string, std::string> headers;
    std::string body;
  };

  struct Response {
    int status = 200;
    std::string body, content_type = "application/json";
  };

  /// A handler's methods run on the server's thread, and must neither throw nor block.
  class Handler {
   public:
    virtual ~Handler() = default;
    /// The server asks this before the body is read, so that no stranger can fill the memory.
    virtual bool is_authorized(const Request& request) = 0;
    /// Returns the response for an error that the server has found itself. `request` has what was read so far.
    virtual Response refusal(const Request& request, int status, const std::string& reason) = 0;
    /// Takes a request. The handler owes a respond(), unless the client hangs up first.
    virtual void receive(Request request) = 0;
    /// The server calls this once after each receive(). It does so before it sends the last `held_back_bytes` of the
    /// response, so a handler hears of a delivery before the client has all of it. Without `was_delivered`, the client
    /// has hung up or stopped reading before that.
    virtual void finished(std::int64_t request, bool was_delivered) = 0;
  };

  /// Throws InputError if a server could not have this address or these files.
  static void check(const Options& options);

  /// `handler` must outlive the server. Throws InputError if it cannot listen.
  HttpServer(const Options& options, Handler& handler);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  std::uint16_t port() const;
  /// Says that the response will be server-sent events. Until it comes, the client gets a comment every second, so that
  /// its deadline for reading does not pass.
  void promise_events(std::int64_t request);
  /// Sends the response, unless the client has hung up.
  void respond(std::int64_t request, Response response);

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace troupe
