#pragma once

#include <troupe/kernels/autograd.hpp>
#include <troupe/kernels/layouts.hpp>

/// These ops take each row by itself.
namespace troupe {

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);

/// Returns silu(gate) * up, for rows that hold the gates and then the values.
at::Tensor swiglu(const at::Tensor& gate_up);

/// Returns activation(x), times `factor` if that is defined. Unlike ATen's, a value does not depend on its place in the
/// tensor, so a sampler's result does not depend on its batch.
at::Tensor activate(Activation activation, const at::Tensor& x, const at::Tensor& factor = {});

/// Rotates the queries and keys in `qkv` by the angles in cos and sin [rows, pairs]. That turns the first 2 * pairs
/// dimensions of each head, and leaves the others as they are.
at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape);

/// On the CPU it is summed in double precision, and does not depend on the thread count, so all ranks clip alike.
double sum_of_squares(const at::Tensor& x);
/// Returns the sum over tensors of one device. It waits for a GPU once.
double sum_of_squares(const Tensors& all);

namespace plain {

at::Tensor activate(Activation activation, const at::Tensor& x, const at::Tensor& factor = {});
at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);
at::Tensor swiglu(const at::Tensor& gate_up);
at::Tensor rope(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape);

}  // namespace plain

/// A kernel for rope(), without a backward pass. A `direction` of -1 turns the other way.
using Rotation = at::Tensor(const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin, HeadShape shape,
                            float direction);
/// Returns rope() and its backward pass, both from that kernel.
at::Tensor rope_by(Rotation* rotate, const at::Tensor& qkv, const at::Tensor& cos, const at::Tensor& sin,
                   HeadShape shape);

namespace gpu {

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);
at::Tensor swiglu(const at::Tensor& gate_up);
Rotation rotate;

}  // namespace gpu
}  // namespace troupe
