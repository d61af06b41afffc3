#pragma once

#include <map>
#include <string>

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/spec.hpp>

/// These functions read the safetensors files of a model's folder. All of them throw InputError.
namespace troupe {

using NamedTensors = std::map<std::string, TensorSource>;

/// Whether a file of the folder exists. It throws if the system cannot tell.
bool is_there(const fs::path& path);

NamedTensors open_tensors(const fs::path& folder);

/// Whether `spec` ties the output layer to the embedding, though the files have another. transformers then unties them.
bool has_own_output_layer(const NamedTensors& tensors, const ModelSpec& spec);

/// Takes each tensor of `spec` out of `tensors`, and gives `spec` the names that the files use. It leaves only those
/// that lie outside the language model, and refuses any other weight.
TensorSources take_weights(NamedTensors& tensors, const fs::path& folder, ModelSpec& spec);

}  // namespace troupe
