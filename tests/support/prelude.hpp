#pragma once

// Every test that links LibTorch includes this first. LibTorch defines a CHECK of its own, which would silently replace
// Catch2's.
#include <c10/util/Logging.h>
#undef CHECK
