// The hub converts each data set to Parquet, on a branch that holds SUBSET/SPLIT/0000.parquet and so on.

#include <map>
#include <ranges>
#include <set>

#include <fmt/ranges.h>

#include <troupe/io/formats/json.hpp>
#include <troupe/io/net/hub_cache.hpp>
#include <troupe/io/net/hub_client.hpp>

namespace troupe {
namespace {

constexpr const char* parquet_branch = "refs%2Fconvert%2Fparquet";

/// The Parquet files of one commit, by subset and split.
struct Listing {
  std::string commit;
  std::map<std::string, std::map<std::string, std::set<std::string>>> files;
};

Listing parse_listing(const std::string& text, const std::string& dataset) {
  const Json info = Json::accept(text) ? parse_json(text, dataset) : Json();
  const auto member = [](const Json& object, const char* name) {
    return object.contains(name) ? object[name] : Json();
  };
  const Json commit = member(info, "sha"), siblings = member(info, "siblings");
  if (!commit.is_string() || !is_plain_name(commit.get<std::string>()) || !siblings.is_array()) {
    throw NetworkError("cannot reach a hub: its list of the files of {} is malformed. Check HF_ENDPOINT", dataset);
  }
  Listing listing{commit};
  for (const Json& sibling : siblings) {
    const Json name = member(sibling, "rfilename");
    if (!name.is_string()) continue;
    const fs::path path = name.get<std::string>();
    const std::vector<std::string> parts(path.begin(), path.end());
    // The parts of the name become paths in the cache.
    const bool safe = std::ranges::none_of(parts, [](const std::string& part) {
      return part.starts_with('.') || part == "/" || std::ranges::any_of(part, [](unsigned char c) { return c < ' '; });
    });
    if (parts.size() == 3 && safe && path.extension() == ".parquet") listing.files[parts[0]][parts[1]].insert(path);
  }
  return listing;
}

std::set<std::string> files_of(const HubSplit& wanted, const Listing& listing) {
  const auto names = [](const auto& map) { return fmt::format("{}", fmt::join(std::views::keys(map), ", ")); };
  std::string subset = wanted.subset;
  if (subset.empty()) subset = listing.files.size() == 1 ? listing.files.begin()->first : "default";
  const auto found = listing.files.find(subset);
  if (found == listing.files.end()) {
    throw InputError("the data set {0} has no subset \"{1}\". Write hub:{0}/SUBSET:{2}, with one of: {3}",
                     wanted.dataset, subset, wanted.split, names(listing.files));
  }
  const auto& splits = found->second;
  if (splits.contains(wanted.split)) return splits.at(wanted.split);
  if (splits.contains("partial-" + wanted.split)) {
    throw InputError(
        "the hub has converted only the start of the split \"{0}\" of {1}. Download its files and give their paths, or "
        "ask for the split partial-{0}",
        wanted.split, wanted.dataset);
  }
  throw InputError("the data set {} has no split \"{}\". After the name, write a colon and one of: {}", wanted.dataset,
                   wanted.split, names(splits));
}

}  // namespace

std::vector<fs::path> fetch_split(const HubSplit& split, const HubOptions& options, const DownloadProgress& progress) {
  if (!is_hub_name(split.dataset) || split.dataset.find('/') == std::string::npos) {
    throw InputError("\"{}\" is not a data set's name. Write hub:ORG/NAME:SPLIT or hub:ORG/NAME/SUBSET:SPLIT",
                     split.dataset);
  }
  ensure(!options.cache.empty(), "the hub options name a cache folder");
  const std::string repository = "datasets/" + split.dataset;
  const HubCache cache(fs::absolute(options.cache), repository, options.lock_timeout);
  // This names the listing that the split was fetched by. Each split has its own, since another split may come later,
  // from a newer commit.
  std::string key = fmt::format("troupe:{}:{}.json", split.subset, split.split);
  std::ranges::replace(key, '/', '_');
  const fs::path note = cache.note(key);

  const auto cached_files = [&](const Listing& listing) {
    std::vector<fs::path> paths;
    for (const std::string& name : files_of(split, listing)) {
      if (!cache.has(listing.commit, name)) return std::vector<fs::path>();
      paths.push_back(cache.snapshot(listing.commit) / name);
    }
    return paths;
  };
  if (std::error_code absent; fs::exists(note, absent)) {
    if (auto paths = cached_files(parse_listing(read_file(note), note.string())); !paths.empty()) return paths;
  }
  if (options.offline) {
    throw InputError("HF_HUB_OFFLINE is set, and {} lacks the split \"{}\" of {}. Unset it and run troupe fetch",
                     options.cache.string(), split.split, split.dataset);
  }

  HubClient client(repository, options);
  const std::optional<std::string> text = client.describe_branch(parquet_branch);
  const Listing listing = text ? parse_listing(*text, split.dataset) : Listing();
  if (!text || listing.files.empty()) {
    throw InputError("the hub has not converted {} to Parquet. Download its files, and give their paths",
                     split.dataset);
  }
  for (const std::string& name : files_of(split, listing)) {
    if (cache.has(listing.commit, name)) continue;
    const auto file = client.find(listing.commit, name);
    if (!file) throw Error("the hub lists {} in {}, but does not have it. Try again", name, split.dataset);
    store_in_cache(*file, client, cache, progress);
  }
  // Two writers would share write_file's temporary name.
  const File lock = cache.lock("notes", [](std::size_t) {});
  write_file(note, *text);
  return cached_files(listing);
}

}  // namespace troupe
