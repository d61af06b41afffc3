#pragma once

#include <troupe/kernels/gpu/memory.hpp>
#include <troupe/kernels/gpu/simt/kernels.hpp>
#include <troupe/kernels/support.hpp>

/// The GPU's ops share these helpers.
namespace troupe::gpu {

/// Takes the addresses for a kernel, and refuses a tensor that it could not read. A wrong one would end the process's
/// use of the GPU, with an error that names some later call.
class Launch {
 public:
  explicit Launch(const at::Tensor& first) : device_(first.device()) {}

  template <class T>
  T* address(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.device() == device_ && tensor.is_contiguous(), "a kernel on ", device_,
                " needs contiguous tensors there, got strides ", tensor.strides(), " on ", tensor.device());
    return static_cast<T*>(tensor.data_ptr());
  }

  float* floats(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.scalar_type() == at::kFloat, "a kernel needs float32, got ", tensor.scalar_type());
    return address<float>(tensor);
  }

  simt::Values values(const at::Tensor& tensor) const {
    if (tensor.scalar_type() == at::kBFloat16) return {address<void>(tensor), true};
    return {floats(tensor), false};
  }

  void operator()(const auto& kernel) const { driver()->launch(device_, simt::Kernel{kernel}); }

 private:
  at::Device device_;
};

template <class T>
at::Tensor upload(std::span<const T> items, at::ScalarType type, at::Device device) {
  return upload(std::as_bytes(items), type, device);
}

}  // namespace troupe::gpu
