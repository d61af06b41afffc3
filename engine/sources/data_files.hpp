#pragma once

#include <vector>

#include <troupe/engine/config/sections/data.hpp>
#include <troupe/io/files.hpp>

namespace troupe {

/// These return the files that data.train and data.validation stand for, in order. Both download what is on the hub and
/// not yet in the cache, and throw InputError.
std::vector<fs::path> training_files(const DataConfig& data);
std::vector<fs::path> held_out_files(const DataConfig& data);

/// Downloads and returns the training and validation files that come from the hub. Local ones need not exist.
std::vector<fs::path> fetch_data(DataConfig data);

}  // namespace troupe
