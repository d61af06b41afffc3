#include <dlfcn.h>

#include <troupe/kernels/cpu/repeatable.hpp>

namespace troupe {

bool make_mkl_repeatable() {
  // These come from mkl_types.h, which is not included because LibTorch may have been built without MKL.
  constexpr int branch = 1, off = 1, automatic = 2, success = 0;
  const auto find = [](const char* name) { return reinterpret_cast<int (*)(int)>(::dlsym(RTLD_DEFAULT, name)); };
  // PyTorch's pip wheel has MKL linked in, and exports only its inner names.
  const bool is_shared = find("MKL_CBWR_Get") != nullptr;
  const auto get = find(is_shared ? "MKL_CBWR_Get" : "mkl_serv_cbwr_get");
  const auto set = find(is_shared ? "MKL_CBWR_Set" : "mkl_serv_cbwr_set");
  return get == nullptr || set == nullptr || get(branch) != off || set(automatic) == success;
}

}  // namespace troupe
