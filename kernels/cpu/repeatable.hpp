#pragma once

namespace troupe {

/// By default MKL does not promise the same result from run to run. This asks it to, for the whole process. Returns
/// false if it is too late, because MKL has computed already.
bool make_mkl_repeatable();

}  // namespace troupe
