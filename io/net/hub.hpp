#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <troupe/io/files.hpp>

namespace troupe {

/// Where the Hugging Face hub and its cache are, and how long to keep trying.
struct HubOptions {
  std::string endpoint = "https://huggingface.co";
  /// The folder that holds `models--org--name`.
  fs::path cache;
  /// Goes to the endpoint's own scheme, host and port only.
  std::string token;
  bool offline = false;
  /// Trusted certificates; empty for libcurl's own.
  fs::path ca_bundle;
  /// How many tries in a row may fail without bringing a new byte.
  int attempts = 5;
  /// The pause after the first failure, which doubles with each further one.
  std::chrono::milliseconds retry_delay{500};
  /// A try fails once the server has been silent for this long.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(30);
  /// How long to wait for another process that has locked a file and is not adding to it.
  std::chrono::milliseconds lock_timeout = std::chrono::minutes(10);

  /// Reads the variables and the token file that huggingface_hub reads.
  static HubOptions from_environment();
};

/// Whether `name` has the form of a hub model's name, `org/name` or `name`.
bool is_hub_name(std::string_view name);

/// Hears how many bytes of a file are there, and may throw to end the download.
using DownloadProgress = std::function<void(std::string_view file, std::size_t done, std::size_t total)>;

/// Returns the cache folder with one commit's config, tokenizer and safetensors, after downloading what it lacks.
///
/// `revision` is a branch, a tag or a commit, and `main` if it is empty.
/// A model that is complete in the cache costs no request, so it is never updated. Throws InputError for a model that
/// is unknown, gated, without safetensors, or not cached while offline, and Error for a hub that cannot be reached.
fs::path fetch_model(std::string_view name, const HubOptions& options, const DownloadProgress& progress = {},
                     const std::string& revision = "");

/// The commit that fetch_model() would take from the cache; empty if it would have to ask the hub.
std::string cached_commit(std::string_view name, const HubOptions& options, const std::string& revision);

/// A split of a data set on the hub.
struct HubSplit {
  /// `org/name`
  std::string dataset;
  /// May be empty where there is only one, or one named "default".
  std::string subset;
  std::string split;
};

/// Returns the split's Parquet files in the cache, in order, after downloading those that it lacks. They are the ones
/// that the hub makes of any data set. A split that is complete costs no request. Throws as fetch_model does.
std::vector<fs::path> fetch_split(const HubSplit& split, const HubOptions& options,
                                  const DownloadProgress& progress = {});

/// Shows downloads on stderr.
DownloadProgress show_downloads();

}  // namespace troupe
