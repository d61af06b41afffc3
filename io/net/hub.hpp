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
  /// This is the folder that holds `models--org--name`.
  fs::path cache;
  /// The token goes to the endpoint's own scheme, host and port only.
  std::string token;
  bool offline = false;
  /// This file holds the trusted certificates. If the path is empty, libcurl's own are used.
  fs::path ca_bundle;
  /// This many tries in a row may fail without bringing a new byte.
  int attempts = 5;
  /// This is the pause after the first failure. It doubles with each further one.
  std::chrono::milliseconds retry_delay{500};
  /// A try fails once the server has been silent for this long.
  std::chrono::milliseconds stall_timeout = std::chrono::seconds(30);
  /// A download waits this long for another process that has locked a file and is not adding to it.
  std::chrono::milliseconds lock_timeout = std::chrono::minutes(10);

  /// Reads the variables and the token file that huggingface_hub reads.
  static HubOptions from_environment();
};

/// Whether `name` has the form of a hub model's name, `org/name` or `name`.
bool is_hub_name(std::string_view name);

/// This function is told how many bytes of a file are there, and may throw to end the download.
using DownloadProgress = std::function<void(std::string_view file, std::size_t done, std::size_t total)>;

/// Returns the cache folder with one commit's config, tokenizer and safetensors, after downloading what it lacks.
///
/// `revision` is a branch, a tag or a commit, and `main` if it is empty.
/// A model that is complete in the cache costs no request, so it is never updated. Throws InputError for a model that
/// is unknown, gated, without safetensors, or not cached while offline, and Error for a hub that cannot be reached.
fs::path fetch_model(std::string_view name, const HubOptions& options, const DownloadProgress& progress = {},
                     const std::string& revision = "");

/// Returns the commit that fetch_model() would take from the cache, or an empty string if it would have to ask the hub.
std::string cached_commit(std::string_view name, const HubOptions& options, const std::string& revision);

/// A split of a data set on the hub.
struct HubSplit {
  /// The name has the form `org/name`.
  std::string dataset;
  /// The subset may be empty if the data set has only one, or one named "default".
  std::string subset;
  std::string split;
};

/// Returns the split's Parquet files in the cache, in order, after downloading those that it lacks. They are the ones
/// that the hub makes of any data set. A split that is complete costs no request. Throws as fetch_model does.
std::vector<fs::path> fetch_split(const HubSplit& split, const HubOptions& options,
                                  const DownloadProgress& progress = {});

/// Returns a callback that shows downloads on stderr.
DownloadProgress show_downloads();

}  // namespace troupe
