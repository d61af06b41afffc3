#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include <troupe/io/net/http.hpp>
#include <troupe/io/net/hub.hpp>

namespace troupe {

/// A file at one commit, as the hub describes it.
struct HubFile {
  std::string name;
  std::string commit;
  /// The etag names the content, so commits share a file that did not change.
  std::string etag;
  std::size_t size = 0;
};

/// Talks to the hub about one model or `datasets/org/name`, following its redirects and retrying what may pass.
class HubClient {
 public:
  /// Throws InputError for an endpoint or token that cannot be right.
  HubClient(std::string_view model, HubOptions options);

  /// Returns the commit that a branch or a tag is at.
  std::string commit_of(const std::string& revision);
  /// Returns what the hub's API says of a data set's branch, as JSON. Returns nothing if it has no such branch.
  std::optional<std::string> describe_branch(const std::string& branch);
  /// Returns the hub's description of a file, or nothing if the commit has no such file.
  std::optional<HubFile> find(const std::string& commit, const std::string& name);
  /// Hands each byte of `file` from `offset` on to `append`, once and in order.
  void download(const HubFile& file, std::size_t offset, const std::function<void(std::string_view)>& append);

 private:
  std::string url_of(const std::string& revision, const std::string& name) const;
  HttpResponse describe(const std::string& revision, const std::string& name);
  HttpResponse ask(const std::string& url, std::size_t offset, const BodySink* sink);
  HttpResponse follow(std::string url, std::size_t offset, const BodySink* sink, const std::string& token);
  void retry(const std::string& name, const std::function<void()>& attempt, const std::size_t& done = 0);
  std::string folder_name(std::string_view value, std::string_view header) const;
  [[noreturn]] void refuse(const HttpResponse& response, const std::string& name) const;

  std::string model_;
  HubOptions options_;
  std::string origin_;
  HttpClient http_;
  /// This is the pause that the last answer asked for.
  std::chrono::milliseconds retry_after_{0};
};

class HubCache;

/// Makes `file` appear in the snapshot of its commit. A download that was cut off goes on.
void store_in_cache(const HubFile& file, HubClient& client, const HubCache& cache, const DownloadProgress& progress);

}  // namespace troupe
