#include <algorithm>

#include <troupe/engine/sources/data_files.hpp>
#include <troupe/io/error.hpp>
#include <troupe/io/formats/json.hpp>
#include <troupe/io/glob.hpp>
#include <troupe/io/net/hub.hpp>

namespace troupe {
namespace {

bool is_on_hub(const std::string& entry) { return entry.starts_with(DataFiles::hub_prefix); }

/// Parses ORG/NAME[/SUBSET][:SPLIT].
HubSplit split_of(const std::string& text, const char* usual_split) {
  const std::size_t colon = text.find(':');
  const std::string name = text.substr(0, colon);
  const std::size_t slash = name.find('/', name.find('/') + 1);
  return {name.substr(0, slash), slash == std::string::npos ? "" : name.substr(slash + 1),
          colon == std::string::npos ? usual_split : text.substr(colon + 1)};
}

/// Returns the files of a folder that save_to_disk wrote. For a DatasetDict, they are those of the usual split.
std::vector<fs::path> saved_files(fs::path folder, std::string_view key, const char* usual_split) {
  if (fs::exists(folder / "dataset_dict.json")) {
    const Json splits = read_json_object(folder / "dataset_dict.json").value("splits", Json());
    if (std::ranges::count(splits, Json(usual_split)) == 0) {
      throw InputError(R"({0}: {1} has no split "{2}". Name the folder of one of {3}, as in {1}/NAME)", key,
                       folder.string(), usual_split, to_text(splits));
    }
    folder /= usual_split;
  }
  const Json state = fs::exists(folder / "state.json") ? read_json_object(folder / "state.json") : Json::object();
  std::vector<fs::path> files;
  for (const Json& file : state.value("_data_files", Json())) {
    if (file.contains("filename") && file["filename"].is_string())
      files.push_back(folder / file["filename"].get<std::string>());
  }
  if (files.empty() || !state.value("_indices_data_files", Json()).empty()) {
    throw InputError("{0}: {1} is a folder, and not as save_to_disk writes one. Name its files, as in {1}/*.parquet",
                     key, folder.string());
  }
  return files;
}

std::vector<fs::path> local_files(const std::string& entry, std::string_view key, const char* usual_split) {
  std::error_code absent;
  if (fs::is_directory(entry, absent)) return saved_files(entry, key, usual_split);
  if (fs::exists(entry, absent)) return {entry};
  std::vector<fs::path> files = glob(entry);
  if (!files.empty()) return files;
  if (entry.find_first_of("*?") != std::string::npos) throw InputError("{}: no file matches {}", key, entry);
  // Opening it will say why it cannot be read.
  if (fs::path(entry).has_extension()) return {entry};
  throw InputError("{}: cannot find {}. Check the path. A data set on the hub is written hub:ORG/NAME", key, entry);
}

std::vector<fs::path> files_of(const DataFiles& entries, std::string_view key, const char* usual_split) {
  std::vector<fs::path> files;
  for (const std::string& entry : entries) {
    const std::vector<fs::path> own =
        is_on_hub(entry) ? fetch_split(split_of(entry.substr(DataFiles::hub_prefix.size()), usual_split),
                                       HubOptions::from_environment(), show_downloads())
                         : local_files(entry, key, usual_split);
    files.insert(files.end(), own.begin(), own.end());
  }
  return files;
}

}  // namespace

std::vector<fs::path> training_files(const DataConfig& data) { return files_of(data.train, "data.train", "train"); }

std::vector<fs::path> held_out_files(const DataConfig& data) {
  return files_of(data.validation, "data.validation", "test");
}

std::vector<fs::path> fetch_data(DataConfig data) {
  for (std::vector<std::string>* entries : {&data.train, &data.validation}) {
    std::erase_if(*entries, std::not_fn(is_on_hub));
  }
  std::vector<fs::path> files = training_files(data);
  std::ranges::move(held_out_files(data), std::back_inserter(files));
  return files;
}

}  // namespace troupe
