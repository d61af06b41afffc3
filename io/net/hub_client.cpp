#include <algorithm>
#include <cctype>
#include <thread>
#include <utility>

#include <troupe/io/calls/call.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/net/hub_cache.hpp>
#include <troupe/io/net/hub_client.hpp>
#include <troupe/io/terminal.hpp>
#include <troupe/io/text/regex.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr int max_redirects = 10;
constexpr std::chrono::seconds max_pause{60};

/// Mirrors answer a plain 404, without the hub's error code.
bool is_absent_file(const HttpResponse& response) {
  const std::string_view code = response.header("x-error-code");
  return response.status == 404 && (code.empty() || code == "EntryNotFound");
}

/// The hub describes a large file in its redirect to the storage host, whose own headers mean something else.
bool describes_linked_file(const HttpResponse& response) {
  return !response.redirect.empty() && response.headers.contains("x-linked-etag") &&
         response.headers.contains("x-linked-size");
}

/// Returns what the hub says of an error, to be added to a message. It ends where it would repeat the token.
std::string words_of(const HttpResponse& response, const std::string& token) {
  std::string message(response.header("x-error-message"));
  if (!token.empty()) message.resize(std::min(message.size(), message.find(token)));
  return message.empty() ? "" : fmt::format(" (it says: {})", excerpt(message));
}

/// A refusal for too many requests has a header such as `RateLimit: "api";r=0;t=55`, with the seconds that are left of
/// a window of five minutes.
std::chrono::seconds pause_asked_by(const HttpResponse& response) {
  constexpr std::size_t max_seconds = 600;
  std::size_t seconds = response.number("retry-after").value_or(0);
  static const Regex window(R"(;\s*t\s*=\s*(\d{1,9}))");
  const std::string limit = to_valid_utf8(response.header("ratelimit"));
  if (const auto left = window.extract(limit); left && response.status == 429)
    seconds = std::stoul(std::string(*left)) + 1;
  return std::chrono::seconds(std::min(seconds, max_seconds));
}

std::string_view unquoted(std::string_view etag) {
  if (etag.starts_with("W/")) etag.remove_prefix(2);
  return etag.size() >= 2 && etag.starts_with('"') && etag.ends_with('"') ? etag.substr(1, etag.size() - 2) : etag;
}

}  // namespace

HubClient::HubClient(std::string_view model, HubOptions options)
    : model_(model),
      options_(std::move(options)),
      origin_(origin_of(options_.endpoint)),
      http_(options_.ca_bundle, options_.stall_timeout) {
  if (origin_.empty()) throw InputError("HF_ENDPOINT is not a URL. Start it with https:// or http://, or unset it");
  if (!std::ranges::all_of(options_.token, [](unsigned char c) { return std::isgraph(c) != 0; })) {
    throw InputError("the hub token holds a space or a control character. Set HF_TOKEN to the token alone");
  }
  while (options_.endpoint.ends_with('/')) options_.endpoint.pop_back();
}

std::string HubClient::commit_of(const std::string& revision) {
  const std::string name = "config.json";
  const HttpResponse response = describe(revision, name);
  if (response.header("x-error-code") == "RevisionNotFound") {
    throw InputError("{} has no branch, tag or commit {}. Check model.revision", model_, to_text(revision));
  }
  if (!response.ok() && !describes_linked_file(response)) refuse(response, name);
  return folder_name(response.header("x-repo-commit"), "x-repo-commit");
}

std::optional<std::string> HubClient::describe_branch(const std::string& branch) {
  const std::string name = "the list of files";
  std::string body;
  const BodySink sink = [&](std::size_t /*position*/, std::string_view bytes) {
    if (body.append(bytes).size() > max_json_bytes) throw Error("{} sends {} of {} without end", origin_, name, model_);
  };
  HttpResponse response;
  retry(name, [&] {
    body.clear();
    response = ask(fmt::format("{}/api/{}/revision/{}", options_.endpoint, model_, branch), 0, &sink);
  });
  if (response.header("x-error-code") == "RevisionNotFound") return std::nullopt;
  if (!response.ok()) refuse(response, name);
  return body;
}

std::optional<HubFile> HubClient::find(const std::string& commit, const std::string& name) {
  const HttpResponse response = describe(commit, name);
  if (const auto served = response.header("x-repo-commit"); !served.empty() && served != commit) {
    throw Error("{} serves {} of {} from another commit than {}. Try again", origin_, name, model_, commit);
  }
  if (is_absent_file(response)) return std::nullopt;
  const bool linked = describes_linked_file(response);
  if (!response.ok() && !linked) refuse(response, name);

  const auto size = response.number(linked ? "x-linked-size" : "content-length");
  if (!size) throw Error("{} gives no size for {} of {}. Check HF_ENDPOINT", origin_, name, model_);
  const char* etag = response.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag";
  return HubFile{name, commit, folder_name(unquoted(response.header(etag)), etag), *size};
}

void HubClient::download(const HubFile& file, std::size_t offset, const std::function<void(std::string_view)>& append) {
  std::size_t done = offset;
  const BodySink sink = [&](std::size_t position, std::string_view bytes) {
    if (position > done) throw NetworkError("asked for byte {} and got byte {}", done, position);
    if (position + bytes.size() > file.size) {
      throw Error("{} sends more than the {} bytes that it announced for {} of {}", origin_, file.size, file.name,
                  model_);
    }
    // A server that ignores the range starts again at the first byte.
    bytes.remove_prefix(std::min(done - position, bytes.size()));
    if (!bytes.empty()) append(bytes);
    done += bytes.size();
  };
  const auto attempt = [&] {
    if (done == file.size) return;
    // Each try starts at the hub, because the storage host's signed URL expires.
    const HttpResponse response = ask(url_of(file.commit, file.name), done, &sink);
    if (!response.ok()) refuse(response, file.name);
    if (done < file.size) throw NetworkError("got {} of {} bytes", done, file.size);
  };
  retry(file.name, attempt, done);
}

std::string HubClient::url_of(const std::string& revision, const std::string& name) const {
  // A revision such as refs/pr/1 is one part of the address.
  std::string escaped;
  for (const char letter : escape_path(revision)) escaped += letter == '/' ? "%2F" : std::string{letter};
  return fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, model_, escaped, escape_path(name));
}

HttpResponse HubClient::describe(const std::string& revision, const std::string& name) {
  HttpResponse response;
  retry(name, [&] { response = ask(url_of(revision, name), 0, nullptr); });
  return response;
}

/// The hub refuses a token that has expired even for a public model, so that is asked for again without it.
HttpResponse HubClient::ask(const std::string& url, std::size_t offset, const BodySink* sink) {
  HttpResponse response = follow(url, offset, sink, options_.token);
  if (response.status != 401 || options_.token.empty()) return response;
  HttpResponse without = follow(url, offset, sink, "");
  if (without.status == 401 || without.status == 403) return response;
  Terminal().line(fmt::format("warning: {} refuses your token, and {} needs none{}", origin_, model_,
                              words_of(response, options_.token)));
  options_.token.clear();
  return without;
}

/// Returns the answer at the end of the redirects, to a GET into `sink` or else to a HEAD.
HttpResponse HubClient::follow(std::string url, std::size_t offset, const BodySink* sink, const std::string& token) {
  HttpResponse response;
  for (int hop = 0; hop <= max_redirects; ++hop) {
    const HttpRequest request{url, origin_of(url) == origin_ ? token : "", offset};
    const HttpResponse before =
        std::exchange(response, sink != nullptr ? http_.get(request, *sink) : http_.head(request));
    for (const char* header : {"x-repo-commit", "x-linked-etag"}) {
      if (before.headers.contains(header)) response.headers[header] = before.header(header);
    }
    if (may_pass(response.status)) {
      retry_after_ = pause_asked_by(response);
      throw NetworkError("HTTP status {}{}", response.status, words_of(response, options_.token));
    }
    if (response.redirect.empty() || (sink == nullptr && describes_linked_file(response))) return response;
    url = response.redirect;
  }
  throw NetworkError("more than {} redirects", max_redirects);
}

/// Runs `attempt` until it passes; one that advances `done` starts the count anew, so a flaky link still finishes.
void HubClient::retry(const std::string& name, const std::function<void()>& attempt, const std::size_t& done) {
  std::chrono::milliseconds pause = options_.retry_delay;
  for (int failures = 1;; ++failures) {
    const std::size_t before = done;
    try {
      attempt();
      return;
    } catch (const NetworkError& error) {
      if (done > before) {
        failures = 0;
        pause = options_.retry_delay;
      }
      if (failures >= options_.attempts) {
        throw NetworkError("cannot reach {} for {} of {}: {}. Check the network and HF_ENDPOINT, or give {}", origin_,
                           name, model_, error.what(), is_dataset(model_) ? "local files" : "a model folder");
      }
    }
    if (retry_after_ >= std::chrono::seconds(5)) {
      Terminal().line(fmt::format("{} asks for a pause of {} s{}", origin_, retry_after_.count() / 1000,
                                  options_.token.empty() ? ". With HF_TOKEN it allows more requests" : ""));
    }
    std::this_thread::sleep_for(std::max(pause, std::exchange(retry_after_, {})));
    pause = std::min<std::chrono::milliseconds>(2 * pause, max_pause);
  }
}

/// Checks a header's value that becomes a name in the cache.
std::string HubClient::folder_name(std::string_view value, std::string_view header) const {
  if (!is_plain_name(value)) {
    // The login page of a captive network answers like this too, so a cached model should stand in.
    throw NetworkError("cannot reach a hub at {}: its {} header for {} is missing or malformed. Check HF_ENDPOINT",
                       origin_, header, model_);
  }
  return std::string(value);
}

void HubClient::refuse(const HttpResponse& response, const std::string& name) const {
  const std::string_view code = response.header("x-error-code");
  const char* token_mend = options_.token.empty() ? "set HF_TOKEN" : "check that HF_TOKEN is valid and may read it";
  if (code == "GatedRepo") {
    throw InputError("{0} is gated. Accept its terms at {1}/{0}, and {2}{3}", model_, origin_, token_mend,
                     words_of(response, options_.token));
  }
  if (code == "EntryNotFound") {
    throw InputError("{} has no {}. Choose a model in the format of transformers", model_, name);
  }
  // The hub answers 401 for an unknown model too, so as not to reveal the private ones.
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    throw InputError(
        "cannot find {}{} at {} (HTTP status {} for {}). Check its name, or give the path of {}. If it is private, "
        "{}{}",
        is_dataset(model_) ? "" : "the model ", model_, origin_, response.status, name,
        is_dataset(model_) ? "its files" : "a model folder", token_mend, words_of(response, options_.token));
  }
  throw Error("{} answers HTTP status {} for {} of {}{}", origin_, response.status, name, model_,
              words_of(response, options_.token));
}

}  // namespace troupe
