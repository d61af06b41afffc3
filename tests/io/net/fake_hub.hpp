#pragma once

#include <cstdlib>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include <catch2/catch_test_macros.hpp>

#include "io/net/http_server.hpp"
#include "support/files.hpp"
#include <troupe/io/net/hub.hpp>

namespace troupe::test {

/// Sets an environment variable, or unsets it for a null value, while it lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    set(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { set(before_ ? before_->c_str() : nullptr); }

  void set(const char* value) const { value != nullptr ? ::setenv(name_, value, 1) : ::unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

/// Bytes that differ from place to place, so that a misplaced piece shows.
inline std::string numbered_bytes(std::size_t size) {
  std::string bytes;
  for (int number = 0; bytes.size() < size; ++number) bytes += std::to_string(number) + ' ';
  return bytes.substr(0, size);
}

/// A hub with the one model org/tiny and a storage host beside it, and an empty cache.
///
/// Like the real hub it redirects to a path of its own for small files, and to the storage host for weights.
struct FakeHub {
  ScopedVariable no_proxy{"no_proxy", "127.0.0.1"};
  TempDir dir;
  std::string commit = std::string(40, 'a');
  std::map<std::string, std::string> files = {{"config.json", "{\"layers\": 1}"},
                                              {"tokenizer.json", "{\"vocab\": {}}"},
                                              {"tokenizer_config.json", "{}"},
                                              {"model.safetensors", numbered_bytes(100'000)},
                                              {"pytorch_model.bin", "not wanted"}};
  /// Alters a reply of the hub or of the storage host before it is sent.
  std::function<void(const Request&, Reply&)> hub_fault = [](const Request&, Reply&) {};
  std::function<void(const Request&, Reply&)> storage_fault = [](const Request&, Reply&) {};

  HttpServer storage{[this](const Request& request) {
    Reply reply = content(request, request.path.substr(1));
    reply.headers["ETag"] = "\"of-the-storage-host\"";
    storage_fault(request, reply);
    return reply;
  }};
  HttpServer hub{[this](const Request& request) {
    Reply reply = resolve(request);
    hub_fault(request, reply);
    return reply;
  }};
  HubOptions options{
      .endpoint = hub.url(), .cache = dir / "hub", .attempts = 3, .retry_delay = std::chrono::milliseconds(1)};

  fs::path fetch(const DownloadProgress& progress = {}) const { return fetch_model("org/tiny", options, progress); }
  fs::path folder() const { return options.cache / "models--org--tiny"; }
  std::string etag(const std::string& file) const {
    return fmt::format("{:040x}", std::hash<std::string>()(files.at(file)));
  }
  bool holds(const fs::path& snapshot, const std::string& file) const {
    return read_file(snapshot / file) == files.at(file);
  }

  static std::string unescaped(std::string path) {
    for (auto at = path.find('%'); at != std::string::npos; at = path.find('%', at + 1)) {
      path.replace(at, 3, 1, static_cast<char>(std::stoi(path.substr(at + 1, 2), nullptr, 16)));
    }
    return path;
  }

  Reply content(const Request& request, const std::string& path) const {
    const std::string& bytes = files.at(unescaped(path));
    if (request.range.empty()) return {.body = bytes};
    const std::size_t start = std::stoul(request.range.substr(std::string_view("bytes=").size()));
    if (start >= bytes.size()) return {416};
    const std::string range = fmt::format("bytes {}-{}/{}", start, bytes.size() - 1, bytes.size());
    return {206, {{"Content-Range", range}}, bytes.substr(start)};
  }

  Reply resolve(const Request& request) const {
    if (const std::string prefix = "/small/"; request.path.starts_with(prefix)) {
      return content(request, request.path.substr(prefix.size()));
    }
    const std::string prefix = "/org/tiny/resolve/";
    if (!request.path.starts_with(prefix)) return {401, {{"X-Error-Code", "RepoNotFound"}}};
    const auto slash = request.path.find('/', prefix.size());
    const std::string revision = request.path.substr(prefix.size(), slash - prefix.size());
    if (revision != "main" && revision != "refs%2Fpr%2F1" && revision != commit)
      return {404, {{"X-Error-Code", "RevisionNotFound"}}};

    const std::string path = request.path.substr(slash + 1);
    const std::string file = unescaped(path);
    if (!files.contains(file)) return {404, {{"X-Error-Code", "EntryNotFound"}, {"X-Repo-Commit", commit}}};
    Reply reply{307,
                {{"X-Repo-Commit", commit}, {"X-Linked-ETag", '"' + etag(file) + '"'}, {"Location", "/small/" + path}},
                "Redirecting"};
    if (file.ends_with(".safetensors")) {
      reply.status = 302;
      reply.headers["Location"] = storage.url() + '/' + path;
      reply.headers["X-Linked-Size"] = std::to_string(files.at(file).size());
    }
    return reply;
  }
};

}  // namespace troupe::test
