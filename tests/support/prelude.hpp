#pragma once

// Included before every test that links LibTorch. That defines a CHECK of its own, which would silently replace
// Catch2's.
#include <c10/util/Logging.h>
#undef CHECK
