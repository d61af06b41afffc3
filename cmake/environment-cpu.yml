# What builds the CPU tree and its tests. scripts/lib/environment.sh adds CAF.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.10.0=cpu_mkl*
  - ucx>=1.20,<2
  - ucc>=1.5,<2
  - openssl>=3,<4
  - libhwy>=1.2,<2
  - nlohmann_json>=3.12,<4
  - pcre2>=10.42,<11
  - libutf8proc>=2.9,<3
  - libiconv
  - cli11>=2.4,<3
  - fmt>=10
  - libcurl>=8,<9
  - libboost-headers>=1.84,<2
  - xxhash>=0.8,<0.9
  - yaml-cpp>=0.8,<1
  - libarrow >=21 *cpu
  - libparquet>=21
  - catch2>=3.7,<4
  - gxx_linux-64=14
  - sysroot_linux-64=2.34
  - cmake>=3.25
  - ninja
  - ccache
  - mold
  - pkg-config
