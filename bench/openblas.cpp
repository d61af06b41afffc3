// Preloaded into a peer, this hands PyTorch's float32 matrix products to the OpenBLAS that PEER_OPENBLAS names. All
// else stays with MKL, since OpenBLAS 0.3.34 crashes in PyTorch's batched products.

#include <cstdlib>

#include <dlfcn.h>

using Argument = const void*;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" void sgemm_(Argument turns_a, Argument turns_b, Argument m, Argument n, Argument k, Argument alpha,
                       Argument a, Argument a_stride, Argument b, Argument b_stride, Argument beta, void* c,
                       Argument c_stride) {
  static const auto multiply = reinterpret_cast<decltype(&sgemm_)>(
      ::dlsym(::dlopen(std::getenv("PEER_OPENBLAS"), RTLD_NOW | RTLD_LOCAL), "sgemm_"));
  multiply(turns_a, turns_b, m, n, k, alpha, a, a_stride, b, b_stride, beta, c, c_stride);
}
