// This file downloads one file from the hub into the cache.

#include <memory>
#include <system_error>

#include <troupe/io/net/hub_cache.hpp>
#include <troupe/io/net/hub_client.hpp>
#include <troupe/io/terminal.hpp>

namespace troupe {
namespace {

void write_blob(const HubFile& file, HubClient& client, const HubCache& cache,
                const std::function<void(std::size_t)>& report) {
  const fs::path path = cache.partial_blob(file.etag);
  if (fs::exists(path) && fs::file_size(path) > file.size) fs::remove(path);
  File partial(path, File::Mode::append);
  std::size_t done = partial.size();
  report(done);
  client.download(file, done, [&](std::string_view bytes) {
    partial.write(bytes);
    done += bytes.size();
    report(done);
  });
  partial.sync();
  // Where the file system ignores locks, a second writer shows as extra bytes.
  if (partial.size() != file.size) {
    fs::remove(path);
    throw Error("another process wrote to {} at the same time. Run troupe fetch once, then try again", path.string());
  }
  rename_durably(path, cache.blob(file.etag));
}

}  // namespace

void store_in_cache(const HubFile& file, HubClient& client, const HubCache& cache, const DownloadProgress& progress) {
  const auto report = [&](std::size_t done) {
    if (progress) progress(file.name, done, file.size);
  };
  const File lock = cache.lock(file.etag, report);
  if (cache.has(file.commit, file.name)) return;
  std::error_code absent;
  if (fs::file_size(cache.blob(file.etag), absent) != file.size) write_blob(file, client, cache, report);
  cache.link(file.commit, file.name, file.etag);
}

DownloadProgress show_downloads() {
  return [terminal = std::make_shared<Terminal>()](std::string_view file, std::size_t done, std::size_t total) {
    const auto megabytes = [](std::size_t bytes) { return static_cast<double>(bytes) / 1e6; };
    if (done == total) {
      terminal->line(fmt::format("downloaded {}, {:.1f} MB", file, megabytes(total)));
    } else {
      const Terminal::Row row{
          {fmt::format("downloading {}: {:.1f} of {:.1f} MB", file, megabytes(done), megabytes(total))}};
      terminal->status({&row, 1});
    }
  };
}

}  // namespace troupe
