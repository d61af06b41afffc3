#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/error.hpp>
#include <troupe/io/files.hpp>

namespace troupe {

/// A server that cannot be reached, or that broke off its answer.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct HttpRequest {
  std::string url;
  /// The token is sent as a bearer token, unless it is empty.
  std::string token;
  /// This is the first byte that is wanted. A server is free to ignore it.
  std::size_t offset = 0;
};

struct HttpResponse {
  long status = 0;
  /// The headers' names are in lower case.
  std::map<std::string, std::string, std::less<>> headers;
  /// This is the absolute URL that a redirect points at. It is empty for any other response.
  std::string redirect;

  bool ok() const { return status == 200 || status == 206; }
  /// Returns the header's value, which is empty if the header is absent.
  std::string_view header(std::string_view name) const;
  /// Returns the header's value, if it is a whole number.
  std::optional<std::size_t> number(std::string_view name) const;
};

/// Whether another try may get another status.
inline bool may_pass(long status) { return status == 408 || status == 429 || status >= 500; }

/// A sink takes a piece of a body and its position in the whole file.
using BodySink = std::function<void(std::size_t position, std::string_view bytes)>;

/// Makes one request at a time, keeps connections open between them, and follows no redirect.
class HttpClient {
 public:
  /// A request fails once the server has been silent for `stall_timeout`; an empty `ca_bundle` means libcurl's own.
  HttpClient(fs::path ca_bundle, std::chrono::milliseconds stall_timeout);

  /// Returns the answer whatever its status, and throws NetworkError where there is none.
  HttpResponse head(const HttpRequest& request);
  /// Works as head() does, and hands a successful answer's body to `sink`, which may throw to end the transfer.
  HttpResponse get(const HttpRequest& request, const BodySink& sink);

 private:
  HttpResponse perform(const HttpRequest& request, const BodySink* sink);

  std::unique_ptr<void, void (*)(void*)> handle_;
  fs::path ca_bundle_;
  std::chrono::milliseconds stall_timeout_;
};

/// Returns the certificates to trust: CURL_CA_BUNDLE, SSL_CERT_FILE, or the system's where an installation has left
/// libcurl's own behind. The path is empty for libcurl's own.
fs::path default_ca_bundle();

/// Returns a URL's `scheme://host[:port]`, which holds no password or signature. It is empty unless the URL is HTTP or
/// HTTPS.
std::string origin_of(const std::string& url);

/// Percent-encodes each part of a path, and keeps the slashes.
std::string escape_path(std::string_view path);

}  // namespace troupe
