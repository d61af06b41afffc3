#pragma once

#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <troupe/io/error.hpp>

namespace troupe::test {

struct Request {
  std::string method;
  std::string path;
  std::string authorization;
  std::string range;
};

struct Reply {
  int status = 200;
  std::map<std::string, std::string> headers;
  std::string body;
  /// The body breaks off after this many bytes, though its full length is announced.
  std::size_t cut_at = std::string::npos;
  /// The connection stays open and silent until the client gives up.
  bool stall = false;
};

/// An HTTP server on the loopback interface that answers one request per connection, one at a time.
class HttpServer {
 public:
  using Handler = std::function<Reply(const Request&)>;

  explicit HttpServer(Handler handler)
      : handler_(std::move(handler)), socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    ensure(::bind(socket_, generic, size) == 0 && ::listen(socket_, 16) == 0 &&
               ::getsockname(socket_, generic, &size) == 0,
           "a loopback port is free");
    url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int peer = 0; (peer = ::accept(socket_, nullptr, nullptr)) >= 0; ::close(peer)) answer(peer);
    });
  }
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer() {
    ::shutdown(socket_, SHUT_RDWR);
    thread_.join();
    ::close(socket_);
  }

  const std::string& url() const { return url_; }

  /// The requests since the last call.
  std::vector<Request> take_requests() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  static std::string between(const std::string& text, std::string_view open, std::string_view close) {
    const auto found = text.find(open);
    if (found == std::string::npos) return {};
    const auto start = found + open.size();
    return text.substr(start, text.find(close, start) - start);
  }

  void answer(int peer) {
    std::string head;
    std::array<char, 4096> buffer{};
    while (!head.ends_with("\r\n\r\n")) {
      const ssize_t count = ::recv(peer, buffer.data(), buffer.size(), 0);
      if (count <= 0) return;
      head.append(buffer.data(), count);
    }
    const Request request{between(head, "", " "), between(head, " ", " "), between(head, "\nAuthorization: ", "\r"),
                          between(head, "\nRange: ", "\r")};
    {
      const std::scoped_lock lock(mutex_);
      requests_.push_back(request);
    }

    const Reply reply = handler_(request);
    std::string text = fmt::format("HTTP/1.1 {} Status\r\nConnection: close\r\nContent-Length: {}\r\n", reply.status,
                                   reply.body.size());
    for (const auto& [name, value] : reply.headers) text += fmt::format("{}: {}\r\n", name, value);
    text += "\r\n";
    if (request.method == "GET") text += reply.body.substr(0, reply.cut_at);
    // Status 0 stands for a server that hangs up without a word.
    if (reply.status != 0) ::send(peer, text.data(), text.size(), MSG_NOSIGNAL);
    if (reply.stall) ::recv(peer, buffer.data(), buffer.size(), 0);
  }

  Handler handler_;
  int socket_;
  std::string url_;
  std::mutex mutex_;
  std::vector<Request> requests_;
  std::thread thread_;
};

}  // namespace troupe::test
