#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <exception>
#include <utility>

#include <unistd.h>

#include <troupe/io/host.hpp>
#include <troupe/io/net/http.hpp>
#include <troupe/io/net/http_options.hpp>

namespace troupe {
namespace {

using Clock = std::chrono::steady_clock;

// The body of an error or redirect is read only so that the connection can be used again.
constexpr std::size_t max_ignored_bytes = std::size_t{1} << 20U;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return text;
}

std::optional<std::size_t> parse_number(std::string_view text) {
  std::size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

/// Returns where the body of a successful answer starts in the whole file.
std::size_t start_of_body(const HttpResponse& response) {
  if (response.status != 206) return 0;
  const std::string_view range = response.header("content-range");
  const auto start = parse_number(range.substr(0, range.find('-')).substr(range.starts_with("bytes ") ? 6 : 0));
  if (!start) throw NetworkError("a partial answer does not say where it starts");
  return *start;
}

/// What libcurl's callbacks share during one request.
struct Transfer {
  CURL* handle;
  const BodySink* sink;
  std::chrono::milliseconds stall_timeout;
  Clock::time_point last_heard = Clock::now();
  std::size_t received = 0;
  HttpResponse response;
  std::exception_ptr failure;

  void take_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      // A proxy's or an interim answer may come before the real one.
      response.headers.clear();
    } else if (const auto colon = line.find(':'); colon != std::string_view::npos) {
      std::string_view value = line.substr(colon + 1);
      value.remove_prefix(std::min(value.find_first_not_of(" \t"), value.size()));
      response.headers[lower_case(std::string(line.substr(0, colon)))] =
          value.substr(0, value.find_last_not_of(" \t\r\n") + 1);
    }
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
  }

  void take_body(std::string_view bytes) {
    if (response.ok()) {
      (*sink)(start_of_body(response) + received, bytes);
    } else if (received > max_ignored_bytes) {
      throw NetworkError("HTTP status {}", response.status);
    }
    received += bytes.size();
  }
};

/// Keeps an exception for later, since it must not unwind through C.
template <void (Transfer::*take)(std::string_view)>
std::size_t on_bytes(char* data, std::size_t /*always_one*/, std::size_t count, void* context) noexcept {
  auto& transfer = *static_cast<Transfer*>(context);
  try {
    (transfer.*take)({data, count});
    transfer.last_heard = Clock::now();
    return count;
  } catch (...) {
    transfer.failure = std::current_exception();
    return CURL_WRITEFUNC_ERROR;
  }
}

/// libcurl calls this about once a second, even while nothing arrives.
int on_tick(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) noexcept {
  const auto& transfer = *static_cast<const Transfer*>(context);
  return Clock::now() - transfer.last_heard > transfer.stall_timeout ? 1 : 0;
}

template <class Value>
void set_option(CURL* handle, CURLoption option, Value value) {
  const CURLcode code = curl_easy_setopt(handle, option, value);
  if (code != CURLE_OK) throw Error("libcurl refuses option {}: {}", fmt::underlying(option), curl_easy_strerror(code));
}

CURL* open_handle() {
  CURL* handle = start_libcurl() ? curl_easy_init() : nullptr;
  if (handle == nullptr) throw Error("cannot start libcurl");
  return handle;
}

/// Returns a part of the URL, or an empty string if it has no such part.
std::string url_part(CURLU* url, CURLUPart part) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, CURLU_NO_DEFAULT_PORT) != CURLUE_OK) return {};
  const std::unique_ptr<char, decltype(&curl_free)> owner(text, curl_free);
  return text;
}

}  // namespace

std::string_view HttpResponse::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

std::optional<std::size_t> HttpResponse::number(std::string_view name) const { return parse_number(header(name)); }

HttpClient::HttpClient(fs::path ca_bundle, std::chrono::milliseconds stall_timeout)
    : handle_(open_handle(), curl_easy_cleanup), ca_bundle_(std::move(ca_bundle)), stall_timeout_(stall_timeout) {}

HttpResponse HttpClient::head(const HttpRequest& request) { return perform(request, nullptr); }

HttpResponse HttpClient::get(const HttpRequest& request, const BodySink& sink) { return perform(request, &sink); }

HttpResponse HttpClient::perform(const HttpRequest& request, const BodySink* sink) {
  CURL* handle = handle_.get();
  Transfer transfer{.handle = handle, .sink = sink, .stall_timeout = stall_timeout_};
  std::array<char, CURL_ERROR_SIZE> detail{};
  // The handle must not keep pointers into this frame. A reset leaves its connections open.
  const std::unique_ptr<CURL, decltype(&curl_easy_reset)> reset(handle, curl_easy_reset);

  if (const CURLcode code = set_common_options(handle, request.url, ca_bundle_, request.token); code != CURLE_OK) {
    throw Error("libcurl refuses an option: {}", curl_easy_strerror(code));
  }
  set_option(handle, CURLOPT_NOBODY, sink == nullptr ? 1L : 0L);
  // Sizes and ranges must count the bytes of the file itself.
  set_option(handle, CURLOPT_ACCEPT_ENCODING, "identity");
  set_option(handle, CURLOPT_BUFFERSIZE, 512L * 1024);
  set_option(handle, CURLOPT_ERRORBUFFER, detail.data());
  set_option(handle, CURLOPT_HEADERFUNCTION, &on_bytes<&Transfer::take_header>);
  set_option(handle, CURLOPT_HEADERDATA, &transfer);
  set_option(handle, CURLOPT_WRITEFUNCTION, &on_bytes<&Transfer::take_body>);
  set_option(handle, CURLOPT_WRITEDATA, &transfer);
  set_option(handle, CURLOPT_XFERINFOFUNCTION, &on_tick);
  set_option(handle, CURLOPT_XFERINFODATA, &transfer);
  set_option(handle, CURLOPT_NOPROGRESS, 0L);
  if (request.offset > 0) set_option(handle, CURLOPT_RANGE, fmt::format("{}-", request.offset).c_str());

  const CURLcode code = curl_easy_perform(handle);
  if (transfer.failure) std::rethrow_exception(transfer.failure);
  if (code == CURLE_ABORTED_BY_CALLBACK) {
    throw NetworkError("no data for {} s", std::chrono::duration<double>(stall_timeout_).count());
  }
  if (code != CURLE_OK) {
    const bool untrusted = code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    throw NetworkError("{}{}", detail[0] != '\0' ? detail.data() : curl_easy_strerror(code),
                       untrusted ? " (CURL_CA_BUNDLE names the file of trusted certificates)" : "");
  }
  const char* redirect = nullptr;
  curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) transfer.response.redirect = redirect;
  return std::move(transfer.response);
}

fs::path default_ca_bundle() {
  for (const char* name : {"CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (std::string path = environment(name); !path.empty()) return path;
  }
  const auto is_readable = [](const char* path) { return path != nullptr && ::access(path, R_OK) == 0; };
  if (is_readable(curl_version_info(CURLVERSION_NOW)->cainfo)) return {};
  for (const char* path :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}) {
    if (is_readable(path)) return path;
  }
  return {};
}

std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return {};
  const std::string scheme = url_part(parsed.get(), CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return {};
  const std::string port = url_part(parsed.get(), CURLUPART_PORT);
  return scheme + "://" + lower_case(url_part(parsed.get(), CURLUPART_HOST)) + (port.empty() ? "" : ":" + port);
}

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char c : path) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = std::isalnum(byte) != 0 || std::string_view("-._~/").find(c) != std::string_view::npos;
    escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace troupe
