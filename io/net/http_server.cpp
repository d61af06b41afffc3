#include <algorithm>
#include <array>
#include <sstream>
#include <thread>
#include <vector>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http.hpp>
#include <poll.h>

#include <troupe/io/error.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/net/http_server.hpp>

namespace troupe {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::awaitable, asio::use_awaitable, asio::ip::tcp;
using boost::system::error_code;
using std::chrono::milliseconds, std::chrono::seconds;
using Parser = http::request_parser<http::string_body>;

// A connection has `greeting_time` to show a key. After that it has `idle_time` to idle, or to transfer one message.
constexpr seconds greeting_time{10}, idle_time{120};
constexpr milliseconds watch_interval{100}, comment_interval{1000};
// So many connections past the limit are told why they are refused. Any more are only closed.
constexpr std::int64_t max_refused = 64;

asio::ip::address address_of(const HttpServer::Options& options) {
  error_code invalid;
  const auto address = asio::ip::make_address(options.address, invalid);
  if (invalid) throw InputError("the host \"{}\" is no IP address. Give one such as 127.0.0.1", options.address);
  return address;
}

std::optional<asio::ssl::context> tls_of(const HttpServer::Options& options) {
  if (options.certificate.empty() != options.private_key.empty())
    throw InputError("TLS needs both a certificate and its private key");
  if (options.certificate.empty()) {
    if (address_of(options).is_loopback()) return std::nullopt;
    throw InputError(
        "{} is no loopback address, so keys would cross the network. Give a certificate and its private key",
        options.address);
  }
  asio::ssl::context tls(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(tls.native_handle(), TLS1_2_VERSION);
  // Without this callback, OpenSSL would ask for a password on the terminal.
  tls.set_password_callback([](std::size_t, asio::ssl::context::password_purpose) { return std::string(); });
  try {
    tls.use_certificate_chain_file(options.certificate);
    tls.use_private_key_file(options.private_key, asio::ssl::context::pem);
  } catch (const boost::system::system_error& error) {
    throw InputError("{} and {} must be a certificate and its private key, as PEM files without a password: {}",
                     options.certificate, options.private_key, error.code().message());
  }
  return tls;
}

HttpServer::Request head_of(const Parser::value_type& message) {
  const std::string target(message.target());
  HttpServer::Request request{.method = std::string(message.method_string()),
                              .path = target.substr(0, target.find('?'))};
  for (const auto& field : message) {
    std::string name(field.name_string());
    std::ranges::transform(name, name.begin(), [](unsigned char letter) { return std::tolower(letter); });
    request.headers[name] = std::string(field.value());
  }
  return request;
}

/// Returns the status and the reason for a request that could not be read. It throws if the client has gone.
std::pair<int, std::string> flaw_of(const error_code& error) {
  if (error == http::error::body_limit)
    return {413, fmt::format("the body is over {} bytes", HttpServer::max_body_bytes)};
  if (error == http::error::header_limit)
    return {431, fmt::format("the headers are over {} bytes", HttpServer::max_header_bytes)};
  if (error == http::error::end_of_stream || error.category() != make_error_code(http::error::bad_method).category())
    throw boost::system::system_error(error);
  return {400, "this is not valid HTTP: " + error.message()};
}

std::string bytes_of(const HttpServer::Response& response, bool keeps_alive) {
  http::response<http::span_body<const char>> message(static_cast<http::status>(response.status), 11);
  message.set(http::field::content_type, response.content_type);
  message.keep_alive(keeps_alive);
  message.body() = {response.body.data(), response.body.size()};
  if (response.status >= 200) message.prepare_payload();
  return (std::ostringstream() << message).str();
}

constexpr const char* events_head =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";

std::string chunk_of(std::string_view bytes) { return fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes); }

/// Once a stream has begun, an error can only be an event.
std::string events_of(const HttpServer::Response& response) {
  return response.status == 200 ? response.body : fmt::format("event: error\ndata: {}\n\n", response.body);
}

bool has_hung_up(int socket) {
  pollfd polled{socket, POLLRDHUP, 0};
  return ::poll(&polled, 1, 0) > 0;
}

}  // namespace

class HttpServer::Loop {
 public:
  Loop(const Options& options, Handler& handler)
      : handler_(handler), max_connections_(options.max_connections), tls_(tls_of(options)) {
    raise_descriptor_limit();
    try {
      acceptor_ = tcp::acceptor(io_, {address_of(options), options.port});
    } catch (const boost::system::system_error& error) {
      throw InputError("cannot listen on port {} of {}: {}", options.port, options.address, error.code().message());
    }
    port_ = acceptor_.local_endpoint().port();
    asio::co_spawn(io_, accept(), asio::detached);
    asio::co_spawn(io_, watch(), asio::detached);
    thread_ = std::jthread([this](const std::stop_token& stop) {
      const std::stop_callback end(stop, [this] { io_.stop(); });
      io_.run();
    });
  }

  std::uint16_t port() const { return port_; }

  void respond(std::int64_t request, Response response) {
    asio::post(io_, [this, request, given = std::move(response)]() mutable {
      const auto found = waiting_.find(request);
      if (found == waiting_.end()) return;
      found->second->response = std::move(given);
      found->second->bell.cancel();
    });
  }

  void promise_events(std::int64_t request) {
    asio::post(io_, [this, request] {
      if (const auto found = waiting_.find(request); found != waiting_.end()) found->second->gets_events = true;
    });
  }

 private:
  /// A request that the handler has. Cancelling the timer wakes its connection.
  struct Waiting {
    int socket;
    asio::steady_timer bell;
    std::optional<Response> response;
    bool gets_events = false;
  };

  awaitable<void> pause() { co_await asio::steady_timer(io_, watch_interval).async_wait(use_awaitable); }

  awaitable<void> accept() {
    for (;;) {
      error_code error;
      tcp::socket socket = co_await acceptor_.async_accept(asio::redirect_error(use_awaitable, error));
      // When descriptors run out, the caller stays in the queue, and would be offered again at once.
      if (error) co_await pause();
      if (error || connections_ >= max_connections_ + max_refused) continue;
      std::ignore = socket.set_option(tcp::no_delay(true), error);
      const bool is_refused = ++connections_ > max_connections_;
      // An exception means that the client has gone, or has let a deadline pass.
      asio::co_spawn(io_, connect(beast::tcp_stream(std::move(socket)), is_refused),
                     [this](const std::exception_ptr&) { --connections_; });
    }
  }

  awaitable<void> watch() {
    for (;;) {
      co_await pause();
      for (const auto& [id, waiting] : waiting_) {
        if (has_hung_up(waiting->socket)) waiting->bell.cancel();
      }
    }
  }

  awaitable<void> connect(beast::tcp_stream plain, bool is_refused) {
    plain.expires_after(greeting_time);
    if (tls_) {
      asio::ssl::stream<beast::tcp_stream&> secure(plain, *tls_);
      co_await secure.async_handshake(asio::ssl::stream_base::server, use_awaitable);
      co_await serve(secure, plain, is_refused);
    } else {
      co_await serve(plain, plain, is_refused);
    }
    // Closing a socket with unread bytes resets it, and the client would then lose the response.
    plain.socket().shutdown(tcp::socket::shutdown_send);
    plain.expires_after(greeting_time);
    for (std::vector<char> unread(max_header_bytes);;)
      co_await plain.async_read_some(asio::buffer(unread), use_awaitable);
  }

  /// Returns once the connection is to end. `plain` is the stream under any TLS.
  template <class Stream>
  awaitable<void> serve(Stream& stream, beast::tcp_stream& plain, bool is_refused) {
    beast::flat_buffer buffer;
    for (bool goes_on = true; goes_on; plain.expires_after(idle_time)) {
      Parser parser;
      parser.header_limit(max_header_bytes);
      parser.body_limit(max_body_bytes);
      error_code error;
      co_await http::async_read_header(stream, buffer, parser, asio::redirect_error(use_awaitable, error));
      Request request = head_of(parser.get());
      std::pair<int, std::string> flaw;
      if (!error && is_refused) flaw = {503, fmt::format("the server has its {} connections open", max_connections_)};
      if (!error && !handler_.is_authorized(request)) flaw = {401, "the API key is wrong, or has ended"};
      if (!error && flaw.first == 0) {
        plain.expires_after(idle_time);
        // Beast reads no more at a time than the buffer has room for.
        buffer.reserve(std::min<std::size_t>(parser.content_length().value_or(0), max_header_bytes));
        if (beast::iequals(request.header("expect"), "100-continue")) {
          const std::string go_on = bytes_of({100}, true);
          co_await write(stream, go_on);
        }
        co_await http::async_read(stream, buffer, parser, asio::redirect_error(use_awaitable, error));
      }
      if (error) flaw = flaw_of(error);
      if (flaw.first != 0) {
        const std::string refusal = bytes_of(handler_.refusal(request, flaw.first, flaw.second), false);
        co_await write(stream, refusal);
        co_return;
      }
      request.body = std::move(parser.get().body());
      request.id = next_id_++;
      const bool is_there = co_await answer(stream, plain, std::move(request), parser.keep_alive());
      goes_on = is_there && parser.keep_alive();
    }
  }

  /// Returns whether the client has stayed for the whole of the handler's response.
  template <class Stream>
  awaitable<bool> answer(Stream& stream, beast::tcp_stream& plain, Request request, bool keeps_alive) {
    Waiting waiting{plain.socket().native_handle(), asio::steady_timer(io_)};
    const std::int64_t id = request.id;
    waiting_.emplace(id, &waiting);
    handler_.receive(std::move(request));
    bool has_begun = false, is_there = true;
    while (is_there && !waiting.response) {
      error_code rung;
      waiting.bell.expires_after(comment_interval);
      co_await waiting.bell.async_wait(asio::redirect_error(use_awaitable, rung));
      plain.expires_after(idle_time);
      is_there = !has_hung_up(waiting.socket);
      if (is_there && !rung && waiting.gets_events) {
        const std::string comment = (std::exchange(has_begun, true) ? "" : events_head) + chunk_of(":\n\n");
        is_there = co_await write(stream, comment);
      }
    }
    waiting_.erase(id);
    if (!is_there || !waiting.response) {
      handler_.finished(id, false);
      co_return false;
    }
    const std::string bytes =
        has_begun ? chunk_of(events_of(*waiting.response)) + chunk_of("") : bytes_of(*waiting.response, keeps_alive);
    waiting.response.reset();
    const std::size_t early = bytes.size() - std::min(bytes.size(), held_back_bytes);
    if (early > 0) is_there = co_await write(stream, std::string_view(bytes).substr(0, early));
    is_there = is_there && !has_hung_up(waiting.socket);
    handler_.finished(id, is_there);
    if (!is_there) co_return false;
    co_return co_await write(stream, std::string_view(bytes).substr(early));
  }

  template <class Stream>
  static awaitable<bool> write(Stream& stream, std::string_view bytes) {
    error_code error;
    co_await asio::async_write(stream, asio::buffer(bytes), asio::redirect_error(use_awaitable, error));
    co_return !error;
  }

  Handler& handler_;
  std::int64_t max_connections_, connections_ = 0, next_id_ = 0;
  std::optional<asio::ssl::context> tls_;
  std::map<std::int64_t, Waiting*> waiting_;
  asio::io_context io_{1};
  tcp::acceptor acceptor_{io_};
  std::uint16_t port_ = 0;
  // The thread comes last, so that it has ended before any other member does.
  std::jthread thread_;
};

std::string HttpServer::Request::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

void HttpServer::check(const Options& options) {
  address_of(options);
  tls_of(options);
}

HttpServer::HttpServer(const Options& options, Handler& handler) : loop_(std::make_unique<Loop>(options, handler)) {}

HttpServer::~HttpServer() = default;

std::uint16_t HttpServer::port() const { return loop_->port(); }

void HttpServer::promise_events(std::int64_t request) { loop_->promise_events(request); }

void HttpServer::respond(std::int64_t request, Response response) { loop_->respond(request, std::move(response)); }

}  // namespace troupe
