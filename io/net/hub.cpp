#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <initializer_list>
#include <set>
#include <system_error>

#include <unistd.h>

#include <troupe/io/bounded_read.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/host.hpp>
#include <troupe/io/limits.hpp>
#include <troupe/io/net/http.hpp>
#include <troupe/io/net/hub.hpp>
#include <troupe/io/net/hub_cache.hpp>
#include <troupe/io/net/hub_client.hpp>
#include <troupe/io/text/model_files.hpp>
#include <troupe/io/text/utf8.hpp>

namespace troupe {
namespace {

constexpr const char* config_file = "config.json";
constexpr const char* tokenizer_file = "tokenizer.json";
constexpr const char* weights_file = "model.safetensors";
constexpr const char* index_file = "model.safetensors.index.json";

/// Returns the value of the first of `names` that is set and not empty, else `fallback`.
std::string variable(std::initializer_list<const char*> names, std::string fallback = {}) {
  for (const char* name : names) {
    if (std::string value = environment(name); !value.empty()) return value;
  }
  return fallback;
}

fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  return resolve_path(variable(names, fallback.string()), fs::current_path());
}

bool is_true(std::string value) {
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return static_cast<char>(std::tolower(c)); });
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

bool is_name_part(std::string_view part) {
  return is_plain_name(part) && part.size() <= 96 && !part.starts_with('-') && !part.ends_with('-') &&
         !part.ends_with('.') && part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos;
}

bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return path.is_relative() && path.has_filename() &&
         std::ranges::none_of(name, [](unsigned char c) { return std::iscntrl(c) != 0; }) &&
         std::ranges::none_of(path, [](const fs::path& part) { return part == "." || part == ".."; });
}

/// Checks a revision, since it becomes a path in the cache. Returns "main" for an empty one.
std::string checked_revision(const std::string& revision) {
  if (revision.empty()) return "main";
  if (stays_in_folder(revision) && revision.size() <= 200) return revision;
  throw InputError("{} is no revision. Give a branch, a tag or a commit", to_text(revision.substr(0, 200)));
}

/// Returns the files that a safetensors index points at.
std::set<std::string> shards_of(const fs::path& index) {
  const nlohmann::json file = parse_sorted_json(read_bounded(index, max_json_bytes), index.string());
  const nlohmann::json map = file.contains("weight_map") ? file["weight_map"] : nlohmann::json();
  if (!map.is_object() || map.empty()) {
    throw InputError("{} has no weight_map. Delete it to download it again, or choose another model", index.string());
  }
  std::set<std::string> shards;
  for (const nlohmann::json& shard : map) {
    if (!shard.is_string() || !stays_in_folder(shard.get<std::string>())) {
      throw InputError("{} names the shard {}, which is not a file in its folder. Choose another model", index.string(),
                       shard.dump());
    }
    shards.insert(shard.get<std::string>());
  }
  return shards;
}

bool has_config_and_weights(const HubCache& cache, const std::string& commit) {
  const auto has = [&](std::string_view file) { return cache.has(commit, file); };
  if (!has(config_file)) return false;
  return has(weights_file) ||
         (has(index_file) && std::ranges::all_of(shards_of(cache.snapshot(commit) / index_file), has));
}

bool has_vision(const HubCache& cache, const std::string& commit) {
  return read_bounded(cache.snapshot(commit) / config_file, max_json_bytes).find("\"vision_config\"") !=
         std::string::npos;
}

/// Whether the hub has nothing to add to the optional files of a snapshot.
bool knows_optional_files(const HubCache& cache, const std::string& commit) {
  const auto knows = [&](const char* file) { return cache.has(commit, file) || cache.is_marked_absent(commit, file); };
  return std::ranges::all_of(text_files, knows) &&
         (!has_vision(cache, commit) || std::ranges::all_of(processor_files, knows));
}

/// Fills in the snapshot of one commit.
struct Download {
  std::string_view model;
  std::string revision, commit;
  HubClient& client;
  const HubCache& cache;
  const DownloadProgress& progress;

  fs::path run() const {
    require(config_file);
    for (const char* file : text_files) fetch(file);
    if (has_vision(cache, commit)) std::ranges::for_each(processor_files, [&](const char* file) { fetch(file); });
    if (!fetch(weights_file)) {
      if (!fetch(index_file)) {
        throw InputError(
            "{} has no {} or {}. Choose a model with safetensors weights, or convert this one with save_pretrained of "
            "transformers and give that folder",
            model, weights_file, index_file);
      }
      for (const std::string& shard : shards_of(cache.snapshot(commit) / index_file)) require(shard);
    }
    // This comes last, so that a download that breaks off leaves the earlier snapshot in use.
    cache.set_commit(revision, commit);
    return cache.snapshot(commit);
  }

  void require(const std::string& name) const {
    if (cache.has(commit, name)) return;
    const auto file = client.find(commit, name);
    if (!file) throw InputError("{} lacks its file {}. Choose another model", model, name);
    store(*file);
  }

  /// Fetches one file. Returns false if the commit has no such file.
  bool fetch(const std::string& name) const {
    if (cache.has(commit, name)) return true;
    if (cache.is_marked_absent(commit, name)) return false;
    const auto file = client.find(commit, name);
    if (file) {
      store(*file);
    } else {
      cache.mark_absent(commit, name);
    }
    return file.has_value();
  }

  void store(const HubFile& file) const { store_in_cache(file, client, cache, progress); }
};

/// Completes a cached snapshot that could serve as it is, and returns it unchanged if the hub does not help.
fs::path complete_or_keep(std::string_view name, const std::string& revision, const HubOptions& options,
                          const HubCache& cache, const fs::path& cached, const DownloadProgress& progress) {
  std::string commit;
  try {
    // This makes one short try, since a host without a network should not sit through the retries at every start.
    HubOptions impatient = options;
    impatient.attempts = 1;
    impatient.stall_timeout = std::min<std::chrono::milliseconds>(options.stall_timeout, std::chrono::seconds(5));
    commit = HubClient(name, impatient).commit_of(revision);
  } catch (const Error&) {
    return cached;
  }
  try {
    HubClient client(name, options);
    return Download{name, revision, commit, client, cache, progress}.run();
  } catch (const NetworkError&) {
    return cached;
  }
}

}  // namespace

HubOptions HubOptions::from_environment() {
  HubOptions options;
  const fs::path home = path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  options.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  options.endpoint = variable({"HF_ENDPOINT"}, options.endpoint);
  options.offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.ca_bundle = default_ca_bundle();

  options.token = trim(variable({"HF_TOKEN"}));
  const fs::path token_file = path_variable({"HF_TOKEN_PATH"}, home / "token");
  // In a shared HF_HOME the token file is another user's, and public models need none.
  if (options.token.empty() && ::access(token_file.c_str(), R_OK) == 0) options.token = trim(read_file(token_file));

  if (const std::string timeout = variable({"HF_HUB_DOWNLOAD_TIMEOUT"}); !timeout.empty()) {
    int seconds = 0;
    const char* end = timeout.data() + timeout.size();
    if (std::from_chars(timeout.data(), end, seconds).ptr != end || seconds < 1) {
      throw InputError("HF_HUB_DOWNLOAD_TIMEOUT is \"{}\". Set it to a whole number of seconds, 1 or more", timeout);
    }
    options.stall_timeout = std::chrono::seconds(seconds);
  }
  return options;
}

bool is_hub_name(std::string_view name) {
  if (name.ends_with(".git")) return false;
  const auto slash = name.find('/');
  if (slash == std::string_view::npos) return is_name_part(name);
  return is_name_part(name.substr(0, slash)) && is_name_part(name.substr(slash + 1));
}

std::string cached_commit(std::string_view name, const HubOptions& options, const std::string& revision) {
  return HubCache(fs::absolute(options.cache), name, options.lock_timeout)
      .commit_of(checked_revision(revision))
      .value_or("");
}

fs::path fetch_model(std::string_view name, const HubOptions& options, const DownloadProgress& progress,
                     const std::string& revision) {
  const std::string ref = checked_revision(revision);
  if (!is_hub_name(name)) {
    throw InputError("\"{}\" is not a hub model's name. Write it as org/name, or give the path of a model folder",
                     name);
  }
  ensure(!options.cache.empty(), "the hub options name a cache folder");
  const HubCache cache(fs::absolute(options.cache), name, options.lock_timeout);

  if (const auto commit = cache.commit_of(ref); commit && has_config_and_weights(cache, *commit)) {
    if (knows_optional_files(cache, *commit)) return cache.snapshot(*commit);
    if (cache.has(*commit, tokenizer_file)) {
      if (options.offline || !cache.is_writable()) return cache.snapshot(*commit);
      return complete_or_keep(name, ref, options, cache, cache.snapshot(*commit), progress);
    }
  }
  if (options.offline) {
    throw InputError(
        "HF_HUB_OFFLINE is set, and {} lacks the config, tokenizer or weights of {}. Unset it to download the model, "
        "or set HF_HOME to a cache that has it",
        options.cache.string(), name);
  }
  HubClient client(name, options);
  return Download{name, ref, client.commit_of(ref), client, cache, progress}.run();
}

}  // namespace troupe
