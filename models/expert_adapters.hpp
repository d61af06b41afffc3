#pragma once

#include <troupe/io/formats/safetensors.hpp>
#include <troupe/models/spec.hpp>

/// PEFT adapts each of the two fused tensors of a layer's experts with one pair of matrices, which hold a low-rank term
/// for each expert.
namespace troupe {

/// Returns the name under which PEFT has the matrix `A` or `B` for this tensor of experts, or for a part of it.
std::string expert_adapter_name(const ModelSpec& spec, const WeightSpec& weight, char matrix);

/// PEFT interleaves the experts in the columns of one matrix B [outputs, rank * experts]. Troupe has them apart, as
/// [experts, outputs, rank]. These convert a B in float32 from one to the other, and leave any other tensor as it is.
TensorSource as_peft_has_it(const TensorSource& tensor);
TensorSource as_troupe_has_it(const TensorSource& tensor, const std::vector<std::int64_t>& shape);

}  // namespace troupe
