# Where GNU libiconv is installed, its header hides that of libc, and so its library has to be linked.
find_library(Iconv_LIBRARY iconv)
if(Iconv_LIBRARY)
  set(Iconv_IS_BUILT_IN OFF CACHE BOOL "" FORCE)
endif()
find_package(Iconv REQUIRED)
